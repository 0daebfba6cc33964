"""Removes needless copies of the masks, keys and values of attention."""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.simplifications.movement import without_broadcast


@rewrite(ops.attention)
def shrink_mask(b: Builder, node: Node) -> Replacement:
    """Drop a mask that masks nothing, and remove an explicit broadcast from any other."""
    if len(node.inputs) < 4:
        return None
    *operands, mask = node.inputs
    if uniform(mask) == (True if mask.dtype == torch.bool else 0):
        return b.like(node, *operands)
    return b.like(node, *operands, without_broadcast(mask)) if mask.made_by(ops.broadcast) else None


@rewrite(ops.attention)
def share_repeated_heads(b: Builder, node: Node) -> Replacement:
    """Rewrite attention on repeated key and value heads as grouped-query attention."""
    query, key, value, *mask = node.inputs
    single_key, single_value = unrepeated_heads(b, key), unrepeated_heads(b, value)
    if not single_key or not single_value or single_key.shape[-3] != single_value.shape[-3]:
        return None
    return b.like(node, query, single_key, single_value, *mask)


def unrepeated_heads(b: Builder, heads: Value) -> Value | None:
    """Return attention's heads as they were before each was repeated, or None if none was."""
    merged = heads.made_by(ops.reshape)
    repeated = merged and merged.inputs[0].made_by(ops.broadcast)
    if not repeated or repeated.output.rank != heads.rank + 1:
        return None
    (source,), axis, shape = repeated.inputs, heads.rank - 3, repeated.output.shape
    is_per_head = source.shape == with_size(shape, axis + 1, 1)
    if not is_per_head or with_size(heads.shape, axis) != (*shape[:axis], *shape[axis + 2 :]):
        return None
    unsqueezed = source.made_by(ops.reshape)
    original = unsqueezed.inputs[0] if unsqueezed else source
    return b.reshape(original, with_size(heads.shape, axis, source.shape[axis]))
