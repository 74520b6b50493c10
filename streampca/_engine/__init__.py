"""Run plans and projections as Dask graphs."""
