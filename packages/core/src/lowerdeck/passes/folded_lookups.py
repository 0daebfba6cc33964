"""Folds the layers that follow an embedding into its table."""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, rewrite

_MOST_GROWTH_BYTES = 4 << 20
_LARGEST_PRODUCT = 1 << 32
"""The most multiply-accumulates to precompute, so that compiling stays quick."""


@rewrite(ops.linear, ops.layer_norm, ops.rms_norm)
def into_table(b: Builder, node: Node) -> Replacement:
    """Rewrite `f(table[indices])` as `f(table)[indices]`, for a layer `f` that works row by row."""
    rows, parameters = node.inputs[0].before_reshapes(), node.inputs[1:]
    lookup = rows.made_by(ops.take)
    if not lookup or not rows.only_user or lookup.attrs.axis != 0 or rows.dtype != torch.float32:
        return None
    table, indices = lookup.inputs
    if table.data is None or table.shape[1:] != node.inputs[0].shape[-1:]:
        return None
    if not all(each.is_constant for each in parameters):
        return None
    (count, depth), width = table.data.shape, node.output.type.max_shape[-1]
    freed = sum(each.type.max_bytes for each in (table, *parameters) if each.only_user)
    size = count * width * rows.dtype.itemsize
    if size - freed > _MOST_GROWTH_BYTES or count * width * depth > _LARGEST_PRODUCT:
        return None
    results = node.op.reference(table.data, *(each.data for each in parameters), **vars(node.attrs))
    b.inherit(lookup)
    found = b.like(lookup, Value.constant(results, table.name), indices)
    return b.reshape(found, node.output.shape)
