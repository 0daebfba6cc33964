"""A rough clock for choosing between equal forms, fitted on one x86 core.

Its unit is the time of one multiply-accumulate in a large matrix product.
"""

_PER_MOVED_ELEMENT = 8
_PER_WEIGHT = 8
"""A model's weights outgrow the cache, so each call reads them from memory."""
_PER_NODE = 40_000
"""Mostly the waking and joining of threads."""
_COPYING_IN_CACHE, _COPYING_IN_MEMORY = (5, 200), (16, 600)
"""For each element, and for each run of adjacent ones."""
_CACHED_ELEMENTS = 200_000

WINDOW_COSTS = {"any": 1.0, "avx2": 2.5}
"""By `tune_for`, the time of a float product in a convolution that is not pointwise.

The stock runtime's AVX2 kernel for those keeps one of its sums in memory, and waits for it.
"""


def time_of(products: float = 0, moved: float = 0, weights: float = 0, nodes: int = 1) -> float:
    """`moved` counts each element that is read or written outside a matrix product."""
    return products + _PER_MOVED_ELEMENT * moved + _PER_WEIGHT * weights + _PER_NODE * nodes


def time_of_copies(elements: int, runs: int, parts: int = 1) -> float:
    """Of filling a tensor. Several parts are each copied twice: sliced out, and then joined."""
    per_element, per_run = _COPYING_IN_CACHE if elements <= _CACHED_ELEMENTS else _COPYING_IN_MEMORY
    joins = int(parts > 1)
    return (1 + joins) * per_element * elements + per_run * runs + _PER_NODE * (parts + joins)
