"""Runs a float convolution as one matrix product over copied input patches (im2col).

That pays where the runtime's convolution kernel is slower than its matrix kernel.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Value
from lowerdeck_xnnpack.speed import direct
from lowerdeck_xnnpack.speed.cost import Processor

_MOST_PATCH_ELEMENTS = 1 << 22
"""The most elements in a layer's patches: 16 MB, which bounds the memory that they add."""


def is_plain_float(conv: Node) -> bool:
    """Return whether a convolution is float and dense, with static images and constant filters."""
    (x, weight, bias), attrs = conv.inputs, conv.attrs
    is_float = all(each.dtype == torch.float32 for each in (*conv.inputs, conv.output))
    is_dense = attrs.groups == 1 and set(attrs.dilation) == {1} and x.rank == 4
    is_fixed = weight.is_constant and bias.is_constant
    return is_float and is_dense and is_fixed and all(isinstance(n, int) for n in x.shape[1:])


def can_copy(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution with this result shape has patches, and they fit the limit."""
    elements = math.prod(shape[:3]) * math.prod(filters[1:])
    return direct.has_window(filters, stride) and 0 < elements <= _MOST_PATCH_ELEMENTS


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape by patches."""
    product = processor.time_of_convolution(math.prod(shape[:3]), filters, has_window=False)
    return product + time_of_copying(shape, filters, stride, processor)


def time_of_copying(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of `copy_patches` for a convolution with this result shape."""
    if not direct.has_window(filters, stride):
        return 0
    _, height, width, channels = filters
    pixels, rows = math.prod(shape[:3]), shape[0] * shape[1] * stride[0]
    patches, columns = pixels * height * width * channels, rows * shape[2]
    if (height, width) == tuple(stride):
        return processor.time_of_copies(patches, pixels * height)
    parts = math.ceil(width / stride[1])
    padding = processor.time_of_copies(columns * stride[1] * channels, rows)
    across = processor.time_of_copies(columns * width * channels, columns * parts, parts)
    down = processor.time_of_copies(patches, pixels * height, height)
    return padding + across * (width != stride[1]) + down * (height > 1 or stride[0] > 1)


def multiply_patches(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution as copies of its patches, and a pointwise convolution of those."""
    x = copy_patches(b, x, filters.shape[1:3], stride, padding)
    return direct.convolve(b, x, filters.reshape(len(filters), 1, 1, -1), bias)


def copy_patches(
    b: Builder, x: Value, window: Sequence[int], stride: Sequence[int], padding: direct.Padding
) -> Value:
    """Return an image that has, as the channels of each pixel, one window of `x`."""
    counts = [
        (length + sum(sides) - taps) // step + 1
        for length, sides, taps, step in zip(
            x.type.max_shape[1:3], padding, window, stride, strict=True
        )
    ]
    x = _pad_to_whole_strides(b, x, padding, window, stride, counts)
    x = _join_columns(b, x, window[1], stride[1], counts[1])
    return _join_rows(b, x, window[0], stride[0], counts[0])


def _pad_to_whole_strides(
    b: Builder,
    x: Value,
    padding: Sequence[tuple[int, int]],
    window: Sequence[int],
    stride: Sequence[int],
    counts: Sequence[int],
) -> Value:
    """Pad the image, and crop or extend it to the whole strides that the windows touch."""
    sizes = [
        (count - 1 + math.ceil(taps / step)) * step
        for taps, step, count in zip(window, stride, counts, strict=True)
    ]
    sides = [
        (before, max(size - before - length, 0))
        for (before, _), size, length in zip(padding, sizes, x.type.max_shape[1:3], strict=True)
    ]
    x = b.pad(x, [(0, 0), *sides, (0, 0)])
    return _slice_axes(b, x, {1: (0, sizes[0]), 2: (0, sizes[1])})


def _join_columns(b: Builder, x: Value, taps: int, stride: int, count: int) -> Value:
    """Concatenate the columns of each window along the channels, one stride's worth at a time."""
    _, height, width, channels = x.type.max_shape
    strides = b.reshape(x, (x.shape[0], height, width // stride, stride * channels))
    parts = [
        _slice_axes(
            b, strides, {2: (first // stride, count), 3: (0, min(stride, taps - first) * channels)}
        )
        for first in range(0, taps, stride)
    ]
    return b.concat(*parts, axis=3)


def _join_rows(b: Builder, x: Value, taps: int, stride: int, count: int) -> Value:
    _, height, width, channels = x.type.max_shape
    strides = b.reshape(x, (x.shape[0], height // stride, stride, width, channels))
    if taps == stride:
        joined = b.swap_axes(strides, 2, 3)
    else:
        offsets = (divmod(tap, stride) for tap in range(taps))
        parts = [
            _slice_axes(b, strides, {1: (start, count), 2: (row, 1)}) for start, row in offsets
        ]
        joined = b.concat(*parts, axis=4)
    return b.reshape(joined, (x.shape[0], count, width, taps * channels))


def _slice_axes(b: Builder, x: Value, spans: dict[int, tuple[int, int]]) -> Value:
    """Slice several axes by start and size in one node, since every slice is a copy."""
    starts, sizes = zip(
        *(spans.get(axis, (0, size)) for axis, size in enumerate(x.shape)), strict=True
    )
    return x if sizes == x.shape else b.slice(x, starts=starts, sizes=sizes, steps=(1,) * x.rank)
