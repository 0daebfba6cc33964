"""Convolutions of other ranks as two-dimensional ones."""

import functools

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.conv, ops.conv_transpose)
def conv1d_by_conv2d(b: Builder, node: Node) -> Replacement:
    """A 1-D one runs on an image of one row."""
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
    """A 3-D one is a sum of 2-D ones, one for each plane of the filter."""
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


@rewrite(ops.conv_transpose)
def conv_transpose_by_conv(b: Builder, node: Node) -> Replacement:
    """Otherwise it is a `conv`, with a mirrored filter, of the input spread out by zeros."""
    x, weight, bias = node.inputs
    if weight.data is None:
        return None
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
    mirrored = Value.constant(
        weight.data.flip(list(range(1, weight.rank - 1))), weight.name, weight.quant
    )
    ones = [1] * len(padding)
    return b.conv(
        x,
        mirrored,
        bias,
        stride=ones,
        padding=padding,
        dilation=attrs.dilation,
        groups=attrs.groups,
        quant=node.output.quant,
    )
