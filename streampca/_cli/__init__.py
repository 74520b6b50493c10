"""The command line, its configs and its clusters."""
