"""One file for each solver, with its method beside its costs."""
