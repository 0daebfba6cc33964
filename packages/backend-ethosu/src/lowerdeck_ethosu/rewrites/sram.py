"""Splits the layers whose 32-bit intermediate tensors would set a model's peak SRAM."""

import math

from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    rewrite,
    slice_early,
    split_attention_heads,
)

_FEW_ELEMENTS = 1 << 15
"""Layers of up to this many elements are not split: the extra operations outweigh the saving."""
_MOST_PARTS = 3
_NORMS = (ops.layer_norm, ops.rms_norm)
_BYTES_PER_NORMED_ELEMENT = 9
_BYTES_PER_SCORE = 12


def save_sram(graph: Graph) -> None:
    """Run large attention head by head, and halve each norm that would set the peak."""
    slice_early(graph)
    apply_rewrites(graph, [split_attention_heads(_FEW_ELEMENTS)])
    others = (_working_bytes(node) for node in graph if node.op not in _NORMS)
    parts = (_working_bytes(node) // _MOST_PARTS for node in graph if node.op in _NORMS)
    peak = max([*others, *parts, _FEW_ELEMENTS * _BYTES_PER_NORMED_ELEMENT])

    @rewrite(*_NORMS)
    def norm_by_halves(b: Builder, node: Node) -> Replacement:
        x, *parameters = node.inputs
        if not x.type.is_static or x.rank < 2 or _working_bytes(node) <= peak:
            return None
        rows, axis = max((size, axis) for axis, size in enumerate(x.type.max_shape[:-1]))
        if rows == 1:
            return None
        halves = b.narrow(x, axis, 0, rows // 2), b.narrow(x, axis, rows // 2, rows - rows // 2)
        return b.concat(*(b.like(node, half, *parameters) for half in halves), axis=axis)

    apply_rewrites(graph, [norm_by_halves])


def _working_bytes(node: Node) -> int:
    """Estimate the SRAM that a node needs once it is quantized to 8 bits."""
    if node.op in _NORMS:
        return node.output.type.max_elements * _BYTES_PER_NORMED_ELEMENT
    if node.op is ops.attention:
        queries = math.prod(node.output.type.max_shape[:-1])
        return queries * node.inputs[1].type.max_shape[-2] * _BYTES_PER_SCORE
    return sum(x.type.max_elements for x in (*node.inputs, *node.outputs) if not x.is_constant)
