"""Rewrites into the shapes and types that TOSA's operators demand."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, dims, ops, with_size
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_tosa.rules import fill_of

_SMALL = (torch.bool, torch.uint8, torch.int8, torch.int16)


@rewrite(ops.linear)
def linear_by_conv(b: Builder, node: Node) -> Replacement:
    """With constant weights it is a 1x1 convolution, whose rows lie along the width."""
    x, weight, bias = node.inputs
    if not weight.is_constant or not bias.is_constant:
        return None
    image = b.conv(
        b.reshape(x, (1, 1, dims.product(x.shape[:-1]), x.shape[-1])),
        b.reshape(weight, (weight.shape[0], 1, 1, weight.shape[1])),
        bias,
        stride=(1, 1),
        padding=((0, 0), (0, 0)),
        dilation=(1, 1),
        groups=1,
    )
    return b.reshape(image, node.output.shape)


@rewrite(ops.matmul)
def matmul_on_three_axes(b: Builder, node: Node) -> Replacement:
    """Batch axes are broadcast and merged; over one shared matrix they become rows."""
    (left, right), shape = node.inputs, node.output.shape
    if node.attrs.transpose_b:
        right = b.swap_axes(right, right.rank - 2, right.rank - 1)
    if dims.product(right.shape[:-2]) == 1:
        left = b.unsqueeze(b.flatten(left, 0, left.rank - 1), 0)
    else:
        left, right = (b.broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in (left, right))
    left, right = (b.flatten(x, 0, x.rank - 2) for x in (left, right))
    return b.reshape(b.matmul(left, right), shape)


@rewrite(ops.put)
def fill_by_mask(b: Builder, node: Node) -> Replacement:
    """A fill is a choice by whether any index names the place."""
    (x, indices, _), axis = node.inputs, node.attrs.axis
    if not (fill := fill_of(node)):
        return None
    places = b.iota(size=x.shape[axis])
    # The lookup fails on an index out of range.
    hits = b.equal(b.unsqueeze(places, 1), b.take(places, indices, axis=0))
    is_named = b.reshape(b.amax(hits, axes=[1]), with_size((1,) * x.rank, axis, x.shape[axis]))
    return b.where(is_named, fill, x)


@rewrite(ops.cast)
def cast_in_steps(b: Builder, node: Node) -> Replacement:
    """It is a comparison with zero, a choice of one or zero, or goes through a wider integer."""
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype == torch.uint8:
        return b.cast(b.cast(x, torch.int16), dtype)
    if x.dtype == torch.bool:
        return b.where(x, b.tensor(1, dtype), b.tensor(0, dtype))
    return b.not_equal(x, 0) if dtype == torch.bool else b.cast(b.cast(x, torch.int32), dtype)


@rewrite(ops.argmax, ops.max_pool, ops.amax, ops.amin, ops.take, ops.put)
def compare_as_int16(b: Builder, node: Node) -> Replacement:
    """Unsigned and boolean data is widened to int16."""
    source = node.inputs[0].dtype
    if source not in (torch.uint8, torch.bool):
        return None
    operands = (b.cast(x, torch.int16) if x.dtype == source else x for x in node.inputs)
    return b.cast(b.like(node, *operands), node.output.dtype)


@rewrite(Trait.ELEMENTWISE, ops.sum)
def compute_as_int32(b: Builder, node: Node) -> Replacement:
    """Arithmetic and comparisons on narrow integers are done in int32."""
    if node.op in (ops.cast, ops.where) or node.inputs[0].dtype not in _SMALL:
        return None
    wide: Value = b.like(node, *(b.cast(x, torch.int32) for x in node.inputs))
    return b.cast(wide, node.output.dtype)
