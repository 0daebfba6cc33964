"""Rewrites of operators into the shapes and types that TOSA requires."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, dims, ops, with_size
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_tosa.rules import fill_of

_SMALL = (torch.bool, torch.uint8, torch.int8, torch.int16)


@rewrite(ops.linear)
def linear_by_conv(b: Builder, node: Node) -> Replacement:
    """Run a linear layer with constant weights as a 1x1 convolution, with rows along the width."""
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
    """Give a matrix product one batch axis, by broadcasting and merging its batch axes. If the
    whole batch shares the second matrix, those axes merge into the first one's rows instead.
    """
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
    """Write one value at several indices as a `where`, under a mask of the indexed positions."""
    (x, indices, _), axis = node.inputs, node.attrs.axis
    if not (fill := fill_of(node)):
        return None
    positions = b.iota(size=x.shape[axis])
    # The indices go through a lookup so that one out of range fails the call.
    hits = b.equal(b.unsqueeze(positions, 1), b.take(positions, indices, axis=0))
    is_written = b.reshape(b.amax(hits, axes=[1]), with_size((1,) * x.rank, axis, x.shape[axis]))
    return b.where(is_written, fill, x)


@rewrite(ops.cast)
def cast_in_steps(b: Builder, node: Node) -> Replacement:
    """Cast to boolean by comparing with zero, from boolean by selecting one or zero, and otherwise
    through int16 or int32.
    """
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype == torch.uint8:
        return b.cast(b.cast(x, torch.int16), dtype)
    if x.dtype == torch.bool:
        return b.where(x, b.tensor(1, dtype), b.tensor(0, dtype))
    return b.not_equal(x, 0) if dtype == torch.bool else b.cast(b.cast(x, torch.int32), dtype)


@rewrite(ops.argmax, ops.max_pool, ops.amax, ops.amin, ops.take, ops.put)
def select_as_int16(b: Builder, node: Node) -> Replacement:
    """Run an operator that only compares or moves uint8 or boolean data in int16, between two
    casts.
    """
    source = node.inputs[0].dtype
    if source not in (torch.uint8, torch.bool):
        return None
    operands = (b.cast(x, torch.int16) if x.dtype == source else x for x in node.inputs)
    return b.cast(b.like(node, *operands), node.output.dtype)


@rewrite(Trait.ELEMENTWISE, ops.sum)
def compute_as_int32(b: Builder, node: Node) -> Replacement:
    """Compute arithmetic and comparisons on 8-bit and 16-bit integers and booleans in int32."""
    if node.op in (ops.cast, ops.where) or node.inputs[0].dtype not in _SMALL:
        return None
    result: Value = b.like(node, *(b.cast(x, torch.int32) for x in node.inputs))
    return b.cast(result, node.output.dtype)
