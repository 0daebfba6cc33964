"""Rewrites that remove conversions from around a quantized recurrent loop, and from its step."""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_hifi.gates import is_recurrent


@rewrite(ops.linear)
def multiply_all_16_bits(b: Builder, node: Node) -> Replacement:
    """Give a recurrent `linear` with a 16-bit result its 16-bit operand, not that rounded to 8.

    Its kernel takes 16 bits, so the operand would be narrowed only to be widened again.
    """
    x, *parameters = node.inputs
    narrowing = x.made_by(ops.quantize)
    if not narrowing or not is_recurrent(node) or x.dtype.itemsize > 1:
        return None
    (wide,) = narrowing.inputs
    if not wide.dtype == node.output.dtype == torch.int16:
        return None
    return b.emit(ops.linear, [wide, *parameters], quant=node.output.quant)


@rewrite(ops.scan)
def dequantize_row_by_row(b: Builder, node: Node) -> Replacement:
    """Dequantize a sequence in the loop that reads it, so the arena holds one row of floats."""
    body, start = node.attrs.body, node.attrs.carried
    for position in range(start, start + node.attrs.sequences):
        source, row = node.inputs[position].made_by(ops.dequantize), body.inputs[position]
        quant = source.inputs[0].quant if source and source.output.only_user else None
        if source and quant and quant.is_per_tensor and node.inputs.count(source.output) == 1:
            body.inputs[position] = stored = Value(row.type.quantized(quant))
            step = Builder.at(body, source, before=next(iter(body), body.end))
            body.replace_uses(row, step.convert(stored, None))
            operands = [*node.inputs[:position], source.inputs[0], *node.inputs[position + 1 :]]
            return b.emit(ops.scan, operands, **vars(node.attrs))
    return None
