"""Average pools as sums of windows, divided by their counts."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.ir.ops.movement import Padding
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.sums.limits import is_plain_float32, needs_division
from lowerdeck.passes.sums.trees import ones_along

_MOST_TAPS = 25
"""A larger window is summed one axis at a time, which takes fewer additions."""


@rewrite(ops.avg_pool)
def avg_pool_by_sums(b: Builder, node: Node) -> Replacement:
    """Where its last bit can show, a float32 pool is the sums of its windows over their counts."""
    return divided_window_sums(b, node) if is_plain_float32(node) and needs_division(node) else None


def divided_window_sums(b: Builder, pool: Node) -> Value:
    """The result of an average pool, computed from `window_sums`."""
    (x,), attrs = pool.inputs, pool.attrs
    counts: Value | int = math.prod(attrs.window)
    if any(map(any, attrs.padding)):
        # Padding is left out of the count, which is the product of one count for each axis.
        rows, columns = (_counts_along(b, pool, axis) for axis in (1, 2))
        counts = b.mul(rows, columns)
    return b.div(window_sums(b, x, attrs.window, attrs.stride, attrs.padding), counts)


def window_sums(
    b: Builder, x: Value, window: Sequence[int], stride: Sequence[int], padding: Padding
) -> Value:
    """The sum of each window of a channels-last image that is padded with zeros."""
    if math.prod(window) <= _MOST_TAPS:
        return _convolved_with_ones(b, x, window, stride, padding)
    for axis, geometry in enumerate(zip(window, stride, padding, strict=True), start=1):
        x = _sums_along(b, x, axis, *geometry)
    return x


def _counts_along(b: Builder, pool: Node, axis: int) -> Value:
    (x,), attrs = pool.inputs, pool.attrs
    if isinstance(size := x.shape[axis], int):
        ones = b.constant(torch.ones(*(size if a == axis else 1 for a in range(4)), dtype=x.dtype))
    else:
        ones = ones_along(b, x, [axis])
    geometry = attrs.window[axis - 1], attrs.stride[axis - 1], attrs.padding[axis - 1]
    return _sums_along(b, ones, axis, *geometry)


def _sums_along(
    b: Builder, x: Value, axis: int, window: int, stride: int, padding: tuple[int, int]
) -> Value:
    if window == stride == 1:
        return x
    if isinstance(size := x.shape[axis], int):
        count = (size + sum(padding) - window) // stride + 1
        if stride == window or count == 1:
            # Windows that lie side by side are an axis of their own.
            covered = b.narrow(b.pad_axis(x, axis, *padding), axis, 0, count * window)
            windows = b.reshape(covered, with_size(x.shape, axis, count, window))
            return b.squeeze(b.sum(windows, axes=[axis + 1]), axis + 1)
    if axis == 1:
        return _convolved_with_ones(b, x, (window, 1), (stride, 1), (padding, (0, 0)))
    return _convolved_with_ones(b, x, (1, window), (1, stride), ((0, 0), padding))


def _convolved_with_ones(
    b: Builder, x: Value, window: Sequence[int], stride: Sequence[int], padding: Padding
) -> Value:
    batch, height, width, channels = x.shape
    if not isinstance(channels, int):
        # A filter has a static number of channels, so dynamic ones join the batch.
        planes = b.reshape(b.transpose(x, (0, 3, 1, 2)), (batch * channels, height, width, 1))
        sums = _convolved_with_ones(b, planes, window, stride, padding)
        return b.transpose(b.reshape(sums, (batch, channels, *sums.shape[1:3])), (0, 2, 3, 1))
    ones = b.constant(torch.ones(channels, *window, 1, dtype=x.dtype))
    return b.conv(
        x, ones, b.zero_bias(ones), stride=stride, padding=padding, dilation=(1, 1), groups=channels
    )
