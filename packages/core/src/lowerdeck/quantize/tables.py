"""Writes a lookup in a table with a scale for each row in operators that every target has."""

import torch

from lowerdeck.ir import Builder, Graph, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite
from lowerdeck.quantize.weights import quantized_operand


def split_row_scales(graph: Graph) -> None:
    """Rewrite the lookups with a scale for each row."""
    apply_rewrites(graph, [_take_rows_and_scales])


@rewrite(ops.take)
def _take_rows_and_scales(b: Builder, node: Node) -> Replacement:
    """Look up the integers and the scales separately, in a table that has a scale for each row."""
    table, indices = node.inputs
    quant = table.quant
    if table.data is None or not quant or quant.block or quant.zero_point:
        return None
    if not quant.axis == node.attrs.axis == 0 or table.rank != 2:
        return None
    # The report still shows the parts as one lookup.
    b.inherit(node)
    steps = Value.constant(table.data, table.name, Quantization(quant.dtype))
    rows, scales = b.take(steps, indices, axis=0), b.constant(quant.scales[:, None])
    if result := node.output.quant:
        factors = b.take(quantized_operand(scales, torch.int16), indices, axis=0)
        return b.emit(ops.mul, [rows, factors], quant=result)
    return b.mul(b.dequantize(rows), b.take(scales, indices, axis=0))
