"""The numerics, on bare arrays: mergeable states, kernels and eigenproblems."""
