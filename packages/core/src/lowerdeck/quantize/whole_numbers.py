"""Finds the float values that hold only whole numbers, and gives them scales that keep those.

On any other scale, 3 may come back as 2.9999, which a cast to an integer type turns into 2.
"""

import math
from dataclasses import replace

from lowerdeck.ir import Graph, Node, Quantization, Trait, Value, ops

_ROUNDING = (ops.floor, ops.ceil, ops.round, ops.floor_div)
_KEEP_WHOLE = (
    ops.abs, ops.neg, ops.add, ops.sub, ops.mul, ops.remainder, ops.minimum, ops.maximum,
    ops.where, ops.clamp, ops.amax, ops.amin, ops.max_pool, ops.sum, ops.cumsum,
)  # fmt: skip


def whole_values(graph: Graph) -> set[Value]:
    """Return the results of rounding, and all that is computed from those and stays whole."""
    whole: set[Value] = set()
    for node in graph.all_nodes():
        if node.op in _ROUNDING or (not whole.isdisjoint(node.inputs) and _keeps(node, whole)):
            whole.update(node.outputs)
    return whole


def holding_whole_numbers(quant: Quantization) -> Quantization:
    """Round a scale below 1 up to a power of two, of which every whole number is a multiple."""
    if quant.scale >= 1:
        return quant
    return replace(quant, scale=2.0 ** math.ceil(math.log2(quant.scale)))


def _keeps(node: Node, whole: set[Value]) -> bool:
    """Return whether all of a node's operands are whole, and it then gives only whole numbers."""
    if node.op not in _KEEP_WHOLE and Trait.MOVEMENT not in node.op.traits:
        return False
    # These are the limits of a clamp, and the value of padding.
    numbers = (each for each in vars(node.attrs).values() if isinstance(each, float))
    return all(each.is_integer() for each in numbers) and all(
        x in whole
        or not x.dtype.is_floating_point
        or (x.data is not None and x.data.equal(x.data.round()))
        for x in node.inputs
    )
