"""Rewrites of convolutions and pools whose stride, padding or depth exceeds the NPU's limits.

With a stride above the limit, Vela would make an operation for each output element.
"""

import math

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.passes import Replacement, align_to_blocks, crop_or_pad, pad_before_conv, rewrite
from lowerdeck_ethosu.rules import LARGEST_STRIDE, LONGEST_AXIS, padding_fits

_PLANES_TO_PIXELS = (0, 2, 3, 1)


@rewrite(ops.integer_conv)
def conv_on_blocks(b: Builder, node: Node) -> Replacement:
    """Remove a stride above 3 by moving each stride-sized block of pixels into the channels."""
    (_, weight, bias), attrs = node.inputs, node.attrs
    rows, columns = (stride if stride > LARGEST_STRIDE else 1 for stride in attrs.stride)
    if rows == columns == 1 or padding_fits.check(node):
        return None
    if attrs.groups != 1 or not weight.is_constant:
        return None
    zero_points = attrs.zero_point, attrs.weight_zero_point
    x, weight, geometry = align_to_blocks(b, node, {1: rows, 2: columns}, *zero_points)
    planes = x.made_by(ops.transpose)
    if rows > 1 and planes and planes.attrs.order == _PLANES_TO_PIXELS:
        x = _blocks_of_planes(b, planes.inputs[0], rows, columns)
        weight = _blocks_of_planes(b, b.transpose(weight, (0, 3, 1, 2)), rows, columns)
    else:
        x, weight = (_blocks_as_channels(b, each, rows, columns) for each in (x, weight))
    return b.like(node, x, weight, bias, **geometry)


@rewrite(ops.integer_conv)
def conv_on_padded_input(b: Builder, node: Node) -> Replacement:
    """Pad the input separately, if the padding is over 127 or as large as the window."""
    return pad_before_conv(b, node, node.attrs.zero_point) if padding_fits.check(node) else None


@rewrite(ops.integer_conv)
def deep_linear_by_rows(b: Builder, node: Node) -> Replacement:
    """Run a linear layer of more than 65,536 inputs as a convolution over several rows."""
    (x, weight, bias), attrs = node.inputs, node.attrs
    depth = x.type.max_shape[-1]
    if depth <= LONGEST_AXIS or (x.shape[1], *weight.shape[1:]) != (1, 1, 1, depth):
        return None
    if weight.data is None:
        return None
    count = math.ceil(depth / LONGEST_AXIS)

    def stacked(padded: Value) -> Value:
        length = padded.shape[3] // count
        return b.concat(
            *(b.narrow(padded, 3, row * length, length) for row in range(count)), axis=1
        )

    filters = F.pad(weight.data, (0, -depth % count), value=attrs.weight_zero_point)
    rows = stacked(b.pad_axis(x, 3, 0, -depth % count, attrs.zero_point))
    return b.like(node, rows, stacked(b.constant(filters)), bias)


def _blocks_as_channels(b: Builder, x: Value, rows: int, columns: int) -> Value:
    count, height, width, depth = x.type.max_shape
    if rows > 1 and width > columns:
        strips = b.reshape(x, (count * height // rows, rows, width // columns, columns * depth))
        x = b.swap_axes(strips, 1, 2)
    return b.reshape(x, (count, height // rows, width // columns, rows * columns * depth))


def _blocks_of_planes(b: Builder, x: Value, rows: int, columns: int) -> Value:
    """Move blocks of a channels-first image into the channels.

    No step has only the image's few channels as its last axis, which would be slow.
    """
    count, depth, height, width = x.type.max_shape
    grid = height // rows, width // columns
    strips = b.reshape(x, (count * depth * grid[0], rows, grid[1], columns))
    blocks = b.reshape(b.swap_axes(strips, 1, 2), (count, depth, math.prod(grid), rows * columns))
    return b.reshape(b.swap_axes(blocks, 1, 2), (count, *grid, depth * rows * columns))


@rewrite(ops.max_pool)
def max_pool_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """Compute a max pool with a stride above 3 one axis at a time, as the maximum of each block or
    as a slice of a pool with a smaller stride.
    """
    (x,), attrs = node.inputs, node.attrs
    if x.dtype not in ops.SUM_TYPES or set(attrs.dilation) != {1}:
        return None
    least = torch.iinfo(x.dtype).min
    for axis, window, stride, padding in zip(
        (1, 2), attrs.window, attrs.stride, attrs.padding, strict=True
    ):
        count = node.output.type.max_shape[axis]
        if window <= stride:
            x = crop_or_pad(
                b, b.pad_axis(x, axis, padding[0], 0, least), axis, count * stride, least
            )
            blocks = b.reshape(x, with_size(x.shape, axis, count, stride))
            blocks = b.narrow(blocks, axis + 1, 0, window)
            x = b.squeeze(b.amax(blocks, axes=[axis + 1]) if window > 1 else blocks, axis + 1)
        else:
            step = max(size for size in range(1, LARGEST_STRIDE + 1) if stride % size == 0)
            along = slice(None, None, 1 if axis == 1 else -1)
            geometry = {"window": (window, 1), "stride": (step, 1), "padding": (padding, (0, 0))}
            dense = b.like(node, x, **{name: pair[along] for name, pair in geometry.items()})
            x = b.narrow(dense, axis, 0, count, stride // step)
    return x
