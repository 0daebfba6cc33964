"""Decompositions of grouped and padded convolutions, max pools and resizing."""

import functools
import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.convolutions import pad_before_conv, padded_input
from lowerdeck.passes.decompositions import resampling, sampling
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite


@rewrite(ops.conv)
def conv_by_groups(b: Builder, node: Node) -> Replacement:
    """Decompose a grouped convolution into one convolution for each group, and a concatenation."""
    (x, weight, bias), groups = node.inputs, node.attrs.groups
    if x.rank != 4 or groups in (1, x.shape[-1]):
        return None

    def part(value: Value, axis: int, group: int) -> Value:
        size = value.shape[axis] // groups
        return b.narrow(value, axis, group * size, size)

    results = [
        b.like(node, part(x, 3, group), part(weight, 0, group), part(bias, 0, group), groups=1)
        for group in range(groups)
    ]
    return b.concat(*results, axis=3)


@rewrite(ops.conv)
def conv_after_padding(b: Builder, node: Node) -> Replacement:
    """Move a convolution's padding, if the target refuses it, into a `pad` before it."""
    is_padded = any(map(any, node.attrs.padding))
    return pad_before_conv(b, node) if node.output.rank == 4 and is_padded else None


@rewrite(ops.max_pool)
def max_pool_by_slices(b: Builder, node: Node) -> Replacement:
    """Compute a max pool, axis by axis, as the maximum of one slice for each tap of the window."""
    (x,), attrs = node.inputs, node.attrs
    least = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    x = padded_input(b, node, least)
    axes = zip(attrs.window, attrs.stride, attrs.dilation, strict=True)
    for axis, (window, stride, dilation) in enumerate(axes, start=1):
        count = node.output.shape[axis]
        taps = [b.narrow(x, axis, tap * dilation, count, stride) for tap in range(window)]
        x = functools.reduce(b.maximum, taps)
    return x


# These shared decompositions handle infinity and NaN. Listing them here makes float nodes take them
# before the cheaper ones below, which are right only for quantized data.
float_pool_indices = only_in_float(sampling.pool_indices_by_lookup)
float_resize = resampling.resize_axis_by_axis


@rewrite_call(*sampling.MAX_POOLS)
def quantized_pool_indices(b: Builder, node: Node, *_: object) -> Replacement:
    """Compute a quantized max pool's indices by `argmax` over one copy of each window."""
    return sampling.max_pool_with_indices(b, node, may_hold_nan=False)


@rewrite(ops.resize_bilinear)
def resize_by_lookups(b: Builder, node: Node) -> Replacement:
    """Compute a quantized resize, along each axis, as a weighted sum of two lookups."""
    (x,) = node.inputs
    for axis in (1, 2):
        old, new = x.type.max_shape[axis], node.output.type.max_shape[axis]
        if old == new:
            continue
        phases, step, offset = ops.sampling(old, new, node.attrs.align_corners)
        positions = (torch.arange(new) * step + offset).clamp(min=0)
        fractions = (positions % phases / phases).reshape(new, *[1] * (3 - axis))
        near, far = (
            b.take(x, b.constant((positions // phases + side).clamp(max=old - 1)), axis=axis)
            for side in (0, 1)
        )
        x = b.add(
            b.mul(near, b.constant(1 - fractions, x.dtype)),
            b.mul(far, b.constant(fractions, x.dtype)),
        )
    return x
