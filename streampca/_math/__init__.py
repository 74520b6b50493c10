"""Numerics on bare arrays. No Dask, and no global state."""
