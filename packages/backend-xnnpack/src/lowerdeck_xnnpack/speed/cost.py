"""A rough cost model for choosing between equivalent implementations, fitted on one x86 core.

Its unit is the time of one multiply-accumulate in a large matrix product.
"""

_PER_MOVED_ELEMENT = 8
_PER_WEIGHT = 8
"""The cost of reading a weight. Weights outgrow the cache, so each call reads them from memory."""
_PER_NODE = 40_000
"""The fixed cost of a node, which is mostly waking and joining threads."""
_COPYING_IN_CACHE, _COPYING_IN_MEMORY = (5, 200), (16, 600)
"""The costs of a copy: for each element, and for each contiguous run of elements."""
_CACHED_ELEMENTS = 200_000

WINDOW_COSTS = {"any": 1.0, "avx2": 2.5}
"""For each `tune_for`, the cost of a float product in a convolution that is not pointwise.

The stock runtime's AVX2 convolution kernel is slow because it spills an accumulator to memory.
"""


def time_of(products: float = 0, moved: float = 0, weights: float = 0, nodes: int = 1) -> float:
    """Estimate a time. `moved` counts the elements read or written outside a matrix product."""
    return products + _PER_MOVED_ELEMENT * moved + _PER_WEIGHT * weights + _PER_NODE * nodes


def time_of_copies(elements: int, runs: int, parts: int = 1) -> float:
    """Estimate the time to fill a tensor. With several parts, each is sliced and then joined."""
    per_element, per_run = _COPYING_IN_CACHE if elements <= _CACHED_ELEMENTS else _COPYING_IN_MEMORY
    joins = int(parts > 1)
    return (1 + joins) * per_element * elements + per_run * runs + _PER_NODE * (parts + joins)
