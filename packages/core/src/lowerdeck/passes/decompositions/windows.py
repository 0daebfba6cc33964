"""Grouped convolutions, pools and resizing from plainer operators."""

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
    """A grouped one is a convolution for each group, joined."""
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
    """Padding that a target cannot take is added beforehand."""
    is_padded = any(map(any, node.attrs.padding))
    return pad_before_conv(b, node) if node.output.rank == 4 and is_padded else None


@rewrite(ops.max_pool)
def max_pool_by_slices(b: Builder, node: Node) -> Replacement:
    """Along each axis it is the maximum of one slice for each place in the window."""
    (x,), attrs = node.inputs, node.attrs
    least = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    x = padded_input(b, node, least)
    axes = zip(attrs.window, attrs.stride, attrs.dilation, strict=True)
    for axis, (window, stride, dilation) in enumerate(axes, start=1):
        count = node.output.shape[axis]
        taps = [b.narrow(x, axis, tap * dilation, count, stride) for tap in range(window)]
        x = functools.reduce(b.maximum, taps)
    return x


# The forms that handle infinity and NaN come ahead of the cheaper ones for quantized numbers.
float_pool_indices = only_in_float(sampling.pool_indices_by_lookup)
float_resize = resampling.resize_axis_by_axis


@rewrite_call(*sampling.MAX_POOLS)
def quantized_pool_indices(b: Builder, node: Node, *_: object) -> Replacement:
    """Quantized, a max pool's indices need only one copy of each window."""
    return sampling.extremes_of_windows(b, node, may_hold_nan=False)


@rewrite(ops.resize_bilinear)
def resize_by_lookups(b: Builder, node: Node) -> Replacement:
    """Quantized, along each axis it is a weighted sum of two lookups."""
    (x,) = node.inputs
    for axis in (1, 2):
        old, new = x.type.max_shape[axis], node.output.type.max_shape[axis]
        if old == new:
            continue
        phases, step, offset = ops.sampling(old, new, node.attrs.align_corners)
        places = (torch.arange(new) * step + offset).clamp(min=0)
        shares = (places % phases / phases).reshape(new, *[1] * (3 - axis))
        near, far = (
            b.take(x, b.constant((places // phases + side).clamp(max=old - 1)), axis=axis)
            for side in (0, 1)
        )
        x = b.add(
            b.mul(near, b.constant(1 - shares, x.dtype)), b.mul(far, b.constant(shares, x.dtype))
        )
    return x
