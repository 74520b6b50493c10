"""Bytes from storage: which are wanted, fetched ahead of their use, and kept for later passes."""
