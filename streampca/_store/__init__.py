"""Reading zarr with care, and writing so that nothing half done looks whole."""
