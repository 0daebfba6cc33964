"""Decompositions of softmax, means, running sums and argmax into reductions along one axis."""

import math

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.softmax)
def softmax_by_sum(b: Builder, node: Node) -> Replacement:
    """Compute `softmax` as exp(y) / sum(exp(y)), where y is x - max(x)."""
    (x,) = node.inputs
    powers = b.exp(b.sub(x, b.amax(x, axes=[x.rank - 1])))
    return b.div(powers, b.sum(powers, axes=[x.rank - 1]))


@rewrite(ops.mean)
def mean_by_sum(b: Builder, node: Node) -> Replacement:
    """Compute a mean as a sum divided by the count, in at least float32."""
    (x,), axes = node.inputs, node.attrs.axes
    count = math.prod(x.type.max_shape[axis] for axis in axes)
    promoted = b.cast(x, torch.promote_types(x.dtype, torch.float32))
    return b.cast(b.div(b.sum(promoted, axes=axes), float(count)), x.dtype)


@rewrite(ops.sum, ops.amax, ops.amin)
def reduce_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """Reduce several axes one after another, the longest first."""
    (x,), axes = node.inputs, node.attrs.axes
    if len(axes) == 1:
        return None
    for axis in sorted(axes, key=lambda axis: -node.inputs[0].type.max_shape[axis]):
        x = x if x.shape[axis] == 1 else b.like(node, x, axes=[axis])
    return x


@rewrite(ops.argmin)
def integer_argmin_by_argmax(b: Builder, node: Node) -> Replacement:
    """Compute the `argmin` of integers as argmax(-1 - x), which unlike -x cannot overflow."""
    (x,) = node.inputs
    if x.dtype.is_floating_point:
        return None
    return b.argmax(b.sub(-1 if x.dtype.is_signed else 255, x), axes=node.attrs.axes)


@rewrite(ops.argmax)
def integer_argmax_by_positions(b: Builder, node: Node) -> Replacement:
    """Compute the `argmax` of integers as the least position that holds the maximum."""
    (x,), (axis,) = node.inputs, node.attrs.axes
    if x.dtype.is_floating_point:
        return None
    length = x.shape[axis]
    positions = b.reshape(b.iota(size=length), (length, *[1] * (x.rank - 1 - axis)))
    is_peak = b.equal(x, b.amax(x, axes=[axis]))
    return b.amin(b.where(is_peak, positions, length), axes=[axis])


@rewrite(ops.cumsum)
def cumsum_by_doubling(b: Builder, node: Node) -> Replacement:
    """Compute `cumsum` by adding the input to itself shifted by 1, 2, 4 and so on."""
    (x,), axis = node.inputs, node.attrs.axis
    length = x.type.max_shape[axis]
    for step in range((length - 1).bit_length()):
        shift = 1 << step
        x = b.add(x, b.pad_axis(b.narrow(x, axis, 0, length - shift), axis, shift, 0))
    return x
