"""From xarray objects to bare blocks, and back."""
