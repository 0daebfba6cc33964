"""A rough clock for choosing between equal forms, fitted on one x86 core.

Its unit is the time of one multiply-accumulate in a large matrix product.
"""

_PER_MOVED_ELEMENT = 8
_PER_WEIGHT = 8
"""A model's weights outgrow the cache, so each call reads them from memory."""
_PER_NODE = 40_000
"""Mostly the waking and joining of threads."""


def time_of(products: float = 0, moved: float = 0, weights: float = 0, nodes: int = 1) -> float:
    """`moved` counts each element that is read or written outside a matrix product."""
    return products + _PER_MOVED_ELEMENT * moved + _PER_WEIGHT * weights + _PER_NODE * nodes
