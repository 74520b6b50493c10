"""Text and pictures of results."""
