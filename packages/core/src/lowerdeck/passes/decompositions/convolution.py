"""Decompositions of convolutions into plain 2-D ones, or into matrix products."""

import functools
import math

import torch

from lowerdeck.ir import Builder, Node, Value, dims, ops
from lowerdeck.passes.convolutions import padded_input
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.conv, ops.conv_transpose)
def conv1d_by_conv2d(b: Builder, node: Node) -> Replacement:
    """Compute a 1-D convolution as a 2-D one on an image of one row."""
    x, weight, bias = node.inputs
    if x.rank != 3:
        return None
    row = b.like(
        node,
        b.unsqueeze(x, 1),
        b.unsqueeze(weight, 1),
        bias,
        stride=(1, *node.attrs.stride),
        padding=((0, 0), *node.attrs.padding),
        dilation=(1, *node.attrs.dilation),
    )
    return b.squeeze(row, 1)


@rewrite(ops.conv)
def conv3d_by_conv2d(b: Builder, node: Node) -> Replacement:
    """Compute a 3-D convolution as a sum of 2-D ones, one for each plane of the filter."""
    x, weight, bias = node.inputs
    if x.rank != 5:
        return None
    attrs, depth = node.attrs, node.output.shape[1]
    padded = b.pad_axis(x, 1, *attrs.padding[0])

    def plane(index: int) -> Value:
        images = b.narrow(padded, 1, index * attrs.dilation[0], depth, attrs.stride[0])
        return b.like(
            node,
            b.flatten(images, 0, 2),
            b.select(weight, 1, index),
            b.zero_bias(weight) if index else bias,
            stride=attrs.stride[1:],
            padding=attrs.padding[1:],
            dilation=attrs.dilation[1:],
        )

    planes = map(plane, range(weight.type.max_shape[1]))
    return b.reshape(functools.reduce(b.add, planes), node.output.shape)


@rewrite(ops.conv)
def conv_by_matmul(b: Builder, node: Node) -> Replacement:
    """Compute a convolution whose weights are not constant as a matrix product with a copy of each
    window (im2col).
    """
    (x, weight, bias), attrs, shape = node.inputs, node.attrs, node.output.shape
    if x.rank != 4 or weight.is_constant:
        return None
    outputs, *window, inputs = weight.type.max_shape
    x, groups = padded_input(b, node), attrs.groups
    for axis in (2, 1):
        starts = range(0, window[axis - 1] * attrs.dilation[axis - 1], attrs.dilation[axis - 1])
        taps = [b.narrow(x, axis, start, shape[axis], attrs.stride[axis - 1]) for start in starts]
        x = b.concat(*taps, axis=3)
    windows = b.reshape(x, (dims.product(shape[:3]), math.prod(window), groups, inputs))
    filters = b.reshape(weight, (groups, outputs // groups, math.prod(window) * inputs))
    product = b.matmul(b.flatten(b.transpose(windows, (2, 0, 1, 3)), 2), filters, transpose_b=True)
    return b.add(b.reshape(b.swap_axes(product, 0, 1), shape), bias)


def _flipped(b: Builder, weight: Value) -> Value:
    """Flip a filter along all of its spatial axes."""
    axes = list(range(1, weight.rank - 1))
    if weight.data is not None:
        return Value.constant(weight.data.flip(axes), weight.name, weight.quant)
    for axis in axes:
        indices = torch.arange(weight.type.max_shape[axis]).flip(0)
        weight = b.take(weight, b.constant(indices), axis=axis)
    return weight


@rewrite(ops.conv_transpose)
def conv_transpose_by_conv(b: Builder, node: Node) -> Replacement:
    """Compute a transposed convolution as a `conv` with a flipped filter, after inserting zeros
    between the input's elements.
    """
    x, weight, bias = node.inputs
    attrs, padding = node.attrs, []
    for axis, stride in enumerate(attrs.stride, start=1):
        spread = b.flatten(
            b.pad_axis(b.unsqueeze(x, axis + 1), axis + 1, 0, stride - 1), axis, axis + 2
        )
        reach = (weight.type.max_shape[axis] - 1) * attrs.dilation[axis - 1]
        crop_before, crop_after = attrs.padding[axis - 1]
        before, after = reach - crop_before, reach - crop_after - (stride - 1)
        x = b.narrow(
            spread, axis, max(-before, 0), spread.shape[axis] + min(before, 0) + min(after, 0)
        )
        padding.append((max(before, 0), max(after, 0)))
    ones = [1] * len(padding)
    return b.conv(
        x,
        _flipped(b, weight),
        bias,
        stride=ones,
        padding=padding,
        dilation=attrs.dilation,
        groups=attrs.groups,
        quant=node.output.quant,
    )
