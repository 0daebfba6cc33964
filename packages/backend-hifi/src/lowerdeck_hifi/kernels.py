"""Conventions of the C functions that the lowerings call: nnlib's and our own."""

ALIGNMENT = 16
"""The alignment in bytes of every tensor, constant and the scratch. It suits both cores."""

NULL = "NULL"


def is_in_nnlib(function: str) -> bool:
    return function.startswith("xa_nn_")
