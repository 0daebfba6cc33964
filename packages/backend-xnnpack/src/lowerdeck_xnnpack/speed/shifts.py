"""Runs a float convolution as one matrix product for all taps, and sums of its shifted results.

This method is also known as kn2row. Like patches, it avoids the runtime's convolution kernel, but
it copies nothing at stride 1: a depthwise convolution of ones shifts, pads and adds. A strided
convolution is the sum of one such convolution for each phase of the stride.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import direct
from lowerdeck_xnnpack.speed.cost import Processor

_MOST_PRODUCTS = 1 << 22
"""The most results of the matrix product: 16 MB, which bounds the memory that they add."""
_MOST_TAPS = 9
"""The most taps along one axis. More would take a depthwise kernel that is far slower."""
_LEAST_CHANNELS, _MOST_PHASES = 8, 4
"""With fewer input channels or more phases, the matrix products are too small to pay."""


def can_shift(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether this method suits a convolution with this result shape."""
    window = filters[1:3]
    overlaps = any(taps > step for taps, step in zip(window, stride, strict=True))
    is_worthwhile = filters[3] >= _LEAST_CHANNELS and math.prod(stride) <= _MOST_PHASES
    fits = max(window) <= _MOST_TAPS and 0 < math.prod(shape) * math.prod(window) <= _MOST_PRODUCTS
    return overlaps and is_worthwhile and fits


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    (outputs, *window, inputs), pixels = filters, math.prod(shape[:3])
    counts = [
        [len(range(first, taps, step)) for first in range(min(taps, step))]
        for taps, step in zip(window, stride, strict=True)
    ]
    phases, time = list(itertools.product(*counts)), 0.0
    for height, width in phases:
        time += processor.time_of_convolution(
            pixels, (height * width * outputs, 1, 1, inputs), False
        )
        time += (width > 1) * processor.time_of_depthwise(pixels, height * outputs, width)
        time += (height > 1) * processor.time_of_depthwise(pixels, outputs, height)
    if (count := math.prod(stride)) > 1:
        time += processor.time_of_copies(count * pixels * inputs, count * pixels // 2, count)
        time += (len(phases) - 1) * processor.time_of(moved=3 * pixels * outputs)
    return time


@dataclass(frozen=True)
class _Phase:
    """The taps that read every `stride`-th pixel from `start` on, along one axis."""

    start: int
    taps: slice
    length: int
    """How many of those pixels they read."""
    padding: tuple[int, int]


def _phases(length: int, taps: int, stride: int, padding: tuple[int, int]) -> list[_Phase]:
    count, available = (length + sum(padding) - taps) // stride + 1, math.ceil(length / stride)
    phases = []
    for first in range(min(taps, stride)):
        offset, start = divmod(first - padding[0], stride)
        end = offset + len(range(first, taps, stride)) + count - 1
        # Taps that read only padding add nothing.
        if (used := min(end, available)) > 0:
            phases.append(_Phase(start, slice(first, None, stride), used, (-offset, end - used)))
    return phases


def add_shifted_products(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution from pointwise convolutions, and sums of their shifted results."""
    if set(stride) == {1}:
        return _at_stride_one(b, x, filters, bias, padding)
    batch, (height, width, channels) = x.shape[0], x.type.max_shape[1:]
    axes = list(map(_phases, (height, width), filters.shape[1:3], stride, padding))
    if not all(axes):
        return direct.convolve(b, x, filters, bias, stride, padding)
    x = b.pad(x, [(0, 0), (0, -height % stride[0]), (0, -width % stride[1]), (0, 0)])
    down, across = x.shape[1] // stride[0], x.shape[2] // stride[1]
    x = b.reshape(x, (batch, down, stride[0], across, stride[1], channels))
    # One transpose moves the short runs of every phase, and is far quicker at that than slices.
    x = b.transpose(x, (0, 2, 4, 1, 3, 5))
    terms: list[Value] = []
    for rows, columns in itertools.product(*axes):
        image = rows.length, columns.length, channels
        starts = 0, rows.start, columns.start, 0, 0, 0
        part = b.slice(x, starts=starts, sizes=(batch, 1, 1, *image), steps=(1,) * x.rank)
        taps, sides = filters[:, rows.taps, columns.taps], (rows.padding, columns.padding)
        terms.append(_at_stride_one(b, b.squeeze(part, 1, 2), taps, None if terms else bias, sides))
    return functools.reduce(b.add, terms)


def _at_stride_one(
    b: Builder, x: Value, filters: torch.Tensor, bias: Value | None, padding: direct.Padding
) -> Value:
    outputs, rows, columns, inputs = filters.shape
    batch, (height, width) = x.shape[0], x.type.max_shape[1:3]
    sums_rows, sums_columns = rows > 1 or any(padding[0]), columns > 1 or any(padding[1])
    by_tap = filters.permute(2, 1, 0, 3).reshape(-1, 1, 1, inputs)
    # The last step adds the bias, since padding must not take it away.
    is_last = not (sums_rows or sums_columns)
    early_bias = bias if bias and is_last else b.constant(torch.zeros(len(by_tap)))
    y = direct.convolve(b, x, by_tap, early_bias)
    if sums_columns:
        y = b.reshape(y, (batch, height, width * columns, rows * outputs))
        y = _sum_taps(b, y, columns, 1, padding[1], None if sums_rows else bias)
        width = y.type.max_shape[2]
    if sums_rows:
        y = b.reshape(y, (batch, 1, height * width * rows, outputs))
        y = _sum_taps(b, y, rows, width, padding[0], bias)
        y = b.reshape(y, (batch, y.type.max_shape[2] // width, width, outputs))
    return y


def _sum_taps(
    b: Builder, y: Value, taps: int, distance: int, padding: tuple[int, int], bias: Value | None
) -> Value:
    """Add the products of taps that are `distance` pixels apart.

    Each pixel has one column of `y` for each tap, so the next term lies `distance` pixels and one
    more column further on.
    """
    channels, apart = y.type.max_shape[3], taps * distance
    ones = b.constant(torch.ones(channels, 1, taps, 1))
    return b.conv(
        y,
        ones,
        bias or b.zero_bias(ones),
        stride=(1, taps),
        padding=((0, 0), (apart * padding[0], apart * padding[1])),
        dilation=(1, apart + 1 if taps > 1 else 1),
        groups=channels,
    )
