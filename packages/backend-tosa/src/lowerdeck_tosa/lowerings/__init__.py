"""Lowerings from IR operators to TOSA, each with its support rules."""
