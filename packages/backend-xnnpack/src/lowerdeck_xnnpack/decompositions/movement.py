"""Broadcasts and lookups, in the forms that XNNPACK and the runtime's kernels take."""

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement, rewrite


@rewrite(ops.broadcast)
def broadcast_by_mul(b: Builder, node: Node) -> Replacement:
    """To static sizes it is a product with ones."""
    (x,) = node.inputs
    grown = [1 if old == new else new for old, new in zip(x.shape, node.output.shape, strict=True)]
    for axis, size in enumerate(grown):
        if not isinstance(size, int):
            return None
        if size != 1:
            x = b.mul(x, b.constant(torch.ones(size, *[1] * (x.rank - 1 - axis)), x.dtype))
    return x


@rewrite(ops.take)
def take_rows_and_scales(b: Builder, node: Node) -> Replacement:
    """From a table with a scale for each row, integers and scales are looked up apart."""
    table, indices = node.inputs
    quant = table.quant
    if table.data is None or not quant or quant.block or quant.zero_point:
        return None
    if not quant.axis == node.attrs.axis == 0 or table.rank != 2:
        return None
    # To the user, the pieces are still the one lookup.
    b.origin = node.origin
    steps = Value.constant(table.data, table.name, Quantization(quant.dtype))
    rows = b.dequantize(b.take(steps, indices, axis=0))
    return b.mul(rows, b.take(b.constant(quant.scales[:, None]), indices, axis=0))
