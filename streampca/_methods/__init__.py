"""One short file for each other analysis. Each is a small problem on a `PCBasis`."""
