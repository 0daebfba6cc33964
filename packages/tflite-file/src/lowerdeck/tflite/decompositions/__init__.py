"""Rewrites of the operators that a runtime's kernels refuse, in terms of those that they take."""
