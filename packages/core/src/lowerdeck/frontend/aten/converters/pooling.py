"""Pooling. Torch decomposes the one-dimensional pools into the two-dimensional ones here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.converters.convolution import Sizes, in_channels_last
from lowerdeck.frontend.aten.converters.taps import resample, weight_type, window_taps
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, per_axis, static
from lowerdeck.ir import Dim, Op, Precision, Value, ops
from lowerdeck.ir.ops.spatial import window_counts


def _overhang(
    b: CallBuilder, x: Value, window: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """Return how far the extra window of `ceil_mode` reaches past the padding, on each axis."""
    space = x.shape[-len(window) :]
    whole_windows = window_counts(space, tuple(window), stride, [(p, p) for p in padding], dilation)
    overhang = []
    for axis, count in enumerate(b.result.shape[-len(window) :]):
        reach = (count - 1) * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        excess = 0 if count == whole_windows[axis] else reach - space[axis] - 2 * padding[axis]
        overhang.append(static(excess))
    return overhang


def _pool(b: CallBuilder, op: Op, x: Value, **per_axis_attrs: Sequence[Any]) -> Value:
    """Apply a channels-last pool. A 3-D pool reduces each plane, and then across the planes."""
    if x.rank == 4:
        return b.apply(op, x, **per_axis_attrs)
    planes = b.apply(
        op, b.flatten(x, 0, 2), **{name: items[1:] for name, items in per_axis_attrs.items()}
    )
    _, height, width, channels = planes.shape
    across = {
        name: (items[0], (0, 0) if name == "padding" else 1)
        for name, items in per_axis_attrs.items()
    }
    pooled = b.apply(op, b.reshape(planes, (*x.shape[:2], height * width, channels)), **across)
    return b.reshape(pooled, (*pooled.shape[:2], height, width, channels))


def max_pool(
    count: int,
    b: CallBuilder,
    x: Value,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Value:
    window, stride, padding, dilation = (
        per_axis(s, count) for s in (window, stride or window, padding, dilation)
    )
    overhang = _overhang(b, x, window, stride, padding, dilation) if ceil_mode else [0] * count
    pairs = [(side, side + extra) for side, extra in zip(padding, overhang, strict=True)]
    geometry = {"window": window, "stride": stride, "padding": pairs, "dilation": dilation}
    return in_channels_last(b, x, count, lambda x: _pool(b, ops.max_pool, x, **geometry))


def avg_pool(
    count: int,
    b: CallBuilder,
    x: Value,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Value:
    decline_unless(x.dtype.is_floating_point)
    window, stride, padding = (per_axis(s, count) for s in (window, stride or window, padding))
    overhang = _overhang(b, x, window, stride, padding, [1] * count) if ceil_mode else [0] * count
    margins = [(side, side + extra) for side, extra in zip(padding, overhang, strict=True)]
    # Padding that the divisor counts becomes explicit zeros. The rest stays the pool's own.
    if divisor:
        counted, uncounted = margins, [(0, 0)] * count
    elif count_include_pad:
        counted, uncounted = [(side, side) for side in padding], [(0, extra) for extra in overhang]
    else:
        counted, uncounted = [(0, 0)] * count, margins

    if count == 3 or divisor:
        b.precision |= Precision.POOL_STAGE

    def pool(x: Value) -> Value:
        padded = b.pad(x, [(0, 0), *counted, (0, 0)])
        mean = _pool(b, ops.avg_pool, padded, window=window, stride=stride, padding=uncounted)
        return b.mul(mean, math.prod(window) / divisor) if divisor else mean

    return in_channels_last(b, x, count, pool)


def max_pool_with_indices(
    count: int, b: CallBuilder, x: Value, window: Sizes, stride: Sizes, *options: Any
) -> tuple[Value, Value]:
    """Compute the values by `max_pool`, since the indices are seldom read and can be erased."""
    *sizes, ceil_mode = window, stride or window, *options
    geometry: list[Any] = [*(per_axis(each, count) for each in sizes), ceil_mode]
    overload = getattr(torch.ops.aten, f"max_pool{count}d_with_indices").default
    return max_pool(count, b, x, *geometry), b.keep(overload, x, *geometry)[1]


for _count in (2, 3):
    converts(f"max_pool{_count}d")(functools.partial(max_pool, _count))
    converts(f"max_pool{_count}d_with_indices")(functools.partial(max_pool_with_indices, _count))
    converts(f"avg_pool{_count}d")(functools.partial(avg_pool, _count))


@converts("max_unpool2d", "max_unpool3d")
def max_unpool(
    b: CallBuilder, x: Value, indices: Value, size: Sequence[Dim], *unused: Any
) -> Value:
    """Convert unpooling to a scatter, whose indices may repeat where the pool's windows overlap."""
    first = x.rank - len(size)
    zeros = b.flatten(b.full(b.result.shape, 0, x.dtype), first)
    arguments = zeros, first, b.flatten(indices, first), b.flatten(x, first)
    (planes,) = b.call(torch.ops.aten.scatter.src, *arguments, types=[zeros.type])
    return b.reshape(planes, b.result.shape)


def _even_windows(x: Value, sizes: Sequence[Dim]) -> list[int] | None:
    """Return the window of an adaptive pool, if its output sizes divide its input sizes."""
    windows = []
    for whole, size in zip(x.shape[-len(sizes) :], sizes, strict=True):
        window = whole // size if size != 0 else 0
        if not isinstance(window, int) or window * size != whole:
            return None
        windows.append(window)
    return windows


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(b: CallBuilder, x: Value, sizes: Sequence[Dim]) -> Value:
    axes = range(x.rank - len(sizes), x.rank)
    if len(sizes) == 2 and any(size != 1 for size in sizes) and (window := _even_windows(x, sizes)):
        return avg_pool(2, b, x, window, window, [0], False, False, None)
    if collapsed := [axis for axis in axes if b.result.shape[axis] == 1]:
        x = b.mean(x, axes=collapsed)
    for axis in axes:
        if x.shape[axis] != b.result.shape[axis]:
            whole, size = static(x.shape[axis]), static(b.result.shape[axis])
            edges = torch.arange(size + 1) * whole
            starts, stops = edges[:-1] // size, -(-edges[1:] // size)
            ones = torch.ones(size, int((stops - starts).max()), dtype=weight_type(x))
            x = resample(b, x, axis, window_taps(starts, stops, ones), averages=True)
    return x


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(b: CallBuilder, x: Value, sizes: Sequence[Dim]) -> tuple[Value, Value]:
    overload = getattr(torch.ops.aten, f"adaptive_max_pool{len(sizes)}d").default
    indices = b.keep(overload, x, sizes)[1]
    for axis in range(x.rank - len(sizes), x.rank):
        whole, size = x.shape[axis], b.result.shape[axis]
        if size == 1:
            x = b.amax(x, axes=[axis])
        elif size != whole:
            whole, size = static(whole), static(size)
            spans = [(i * whole // size, -(-(i + 1) * whole // size)) for i in range(size)]
            peaks = [
                b.apply(ops.amax, b.narrow(x, axis, start, stop - start), axes=[axis])
                for start, stop in spans
            ]
            x = b.concat(*peaks, axis=axis)
    return x, indices
