"""Strides past the NPU's limit. Left to Vela, each output element would be an operation."""

import math

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_ethosu.rules import LARGEST_STRIDE, LONGEST_AXIS, padding_fits

_PLANES_TO_PIXELS = (0, 2, 3, 1)


@rewrite(ops.integer_conv)
def conv_on_blocks(b: Builder, node: Node) -> Replacement:
    """With a stride above 3, each block of one stride becomes the channels of one position."""
    factors = [stride if stride > LARGEST_STRIDE else 1 for stride in node.attrs.stride]
    is_ready = max(factors) > 1 and not padding_fits.check(node)
    return folded_conv(b, node, factors) if is_ready else None


@rewrite(ops.integer_conv)
def conv_on_padded_input(b: Builder, node: Node) -> Replacement:
    """Padding that is as wide as the window is added beforehand."""
    (x, weight, bias), attrs = node.inputs, node.attrs
    if not padding_fits.check(node):
        return None
    padded = b.pad(x, [(0, 0), *attrs.padding, (0, 0)], attrs.zero_point)
    return b.like(node, padded, weight, bias, padding=[(0, 0)] * 2)


@rewrite(ops.integer_conv)
def deep_linear_by_rows(b: Builder, node: Node) -> Replacement:
    """Over more than 65,536 inputs, a linear layer becomes a window of several rows."""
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


def folded_conv(b: Builder, node: Node, factors: list[int]) -> Value | None:
    """The same sums, with that many rows and columns moved into the channels."""
    (x, weight, bias), attrs = node.inputs, node.attrs
    if attrs.groups != 1 or weight.data is None:
        return None
    filters = _undilated(weight.data, attrs.dilation, attrs.weight_zero_point)
    padding = []
    for axis, factor, stride, (before, _) in zip(
        (1, 2), factors, attrs.stride, attrs.padding, strict=True
    ):
        # Taps that do nothing make the window begin and end on whole blocks.
        lead, size = -before % factor, x.type.max_shape[axis]
        reach = _round_up(lead + filters.shape[axis], factor)
        sides = (0, 0) * (3 - axis) + (lead, reach - lead - filters.shape[axis])
        filters = F.pad(filters, sides, value=attrs.weight_zero_point)
        covered = (node.output.type.max_shape[axis] - 1) * stride + reach - before - lead
        length = _round_up(min(size, covered), factor)
        x = with_length(b, x, axis, length, attrs.zero_point)
        padding.append(((before + lead) // factor, (covered - length) // factor))
    weight, planes = b.constant(filters), x.made_by(ops.transpose)
    if factors[0] > 1 and planes and planes.attrs.order == _PLANES_TO_PIXELS:
        x = _blocks_of_planes(b, planes.inputs[0], *factors)
        weight = _blocks_of_planes(b, b.transpose(weight, (0, 3, 1, 2)), *factors)
    else:
        x, weight = (_blocks_as_channels(b, each, *factors) for each in (x, weight))
    return b.like(
        node,
        x,
        weight,
        bias,
        stride=[stride // factor for stride, factor in zip(attrs.stride, factors, strict=True)],
        padding=padding,
        dilation=(1, 1),
    )


def _undilated(filters: torch.Tensor, dilation: tuple[int, int], nothing: int) -> torch.Tensor:
    outputs, height, width, depth = filters.shape
    shape = outputs, (height - 1) * dilation[0] + 1, (width - 1) * dilation[1] + 1, depth
    spread = filters.new_full(shape, nothing)
    spread[:, :: dilation[0], :: dilation[1]] = filters
    return spread


def _round_up(size: int, factor: int) -> int:
    return size + -size % factor


def with_length(b: Builder, x: Value, axis: int, length: int, fill: int) -> Value:
    size = x.type.max_shape[axis]
    return b.pad_axis(b.narrow(x, axis, 0, min(size, length)), axis, 0, max(length - size, 0), fill)


def _blocks_as_channels(b: Builder, x: Value, rows: int, columns: int) -> Value:
    count, height, width, depth = x.type.max_shape
    if rows > 1 and width > columns:
        strips = b.reshape(x, (count * height // rows, rows, width // columns, columns * depth))
        x = b.swap_axes(strips, 1, 2)
    return b.reshape(x, (count, height // rows, width // columns, rows * columns * depth))


def _blocks_of_planes(b: Builder, x: Value, rows: int, columns: int) -> Value:
    """From channels-first, with no step that has only the few channels innermost, which is slow."""
    count, depth, height, width = x.type.max_shape
    grid = height // rows, width // columns
    strips = b.reshape(x, (count * depth * grid[0], rows, grid[1], columns))
    blocks = b.reshape(b.swap_axes(strips, 1, 2), (count, depth, math.prod(grid), rows * columns))
    return b.reshape(b.swap_axes(blocks, 1, 2), (count, *grid, depth * rows * columns))


@rewrite(ops.max_pool)
def max_pool_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """With a stride above 3, it is the maximum of each block, or a slice of a denser pool."""
    (x,), attrs = node.inputs, node.attrs
    if x.dtype not in ops.SUM_TYPES or set(attrs.dilation) != {1}:
        return None
    least = torch.iinfo(x.dtype).min
    for axis, window, stride, padding in zip(
        (1, 2), attrs.window, attrs.stride, attrs.padding, strict=True
    ):
        count = node.output.type.max_shape[axis]
        if window <= stride:
            x = with_length(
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
