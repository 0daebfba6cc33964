"""Lowerings from IR operators to TOSA for the NPUs, each with its support rules."""
