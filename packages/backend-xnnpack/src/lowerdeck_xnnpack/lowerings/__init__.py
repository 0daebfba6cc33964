"""Lowerings from IR operators to XNNPACK nodes, each with its support rules."""
