"""Rewrites of operators that no kernel accepts into ones that a kernel does."""
