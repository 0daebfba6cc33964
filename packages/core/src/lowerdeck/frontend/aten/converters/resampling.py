"""Resizing. Each result reads exactly the elements that it reads in PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from lowerdeck.frontend.aten.converters.byte_images import resize_bytes
from lowerdeck.frontend.aten.converters.convolution import in_channels_last
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, static
from lowerdeck.ir import Builder, Value, ops
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.ir.ops.resampling import Taps, sample_positions

Scales = Sequence[float] | None

_CUBIC_SLOPE = -0.75
# The modes and paddings of `grid_sample`.
_LINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1
_FAR_OUTSIDE = -9.0


def resample(b: Builder, x: Value, axis: int, taps: Taps, averages: bool = False) -> Value:
    return b.resample(x, *map(b.constant, taps), axis=axis, averages=averages)


def weight_type(x: Value) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def window_taps(starts: torch.Tensor, stops: torch.Tensor, weights: torch.Tensor) -> Taps:
    """The taps of windows of unequal length. `weights` has a row as long as the longest for each.

    A short window repeats its last place. The copies share that place's weight, as halves,
    quarters and so on, since a weight of zero would turn an infinity there into NaN.
    """
    offsets, last = torch.arange(weights.shape[1]), (stops - starts - 1)[:, None]
    repeats = offsets - last
    halvings = torch.where(repeats < 0, 0, (repeats + 1).minimum(repeats[:, -1:]))
    kept = offsets.minimum(last)
    return starts[:, None] + kept, weights.gather(1, kept) * 0.5**halvings


def _nearest(b: CallBuilder, x: Value, scales: Scales, mode: str) -> Value:
    def layer(x: Value) -> Value:
        for axis, size in enumerate(b.result.shape[2:], start=1):
            whole, scale = x.shape[axis], scales[axis - 1] if scales else None
            factor = size // whole
            if isinstance(factor, int) and factor * whole == size and scale in (None, factor):
                copies = b.broadcast(
                    b.unsqueeze(x, axis + 1), with_size(x.shape, axis, whole, factor)
                )
                x = b.flatten(copies, axis, axis + 2)
            else:
                positions = torch.arange(float(static(whole))).view(1, 1, -1, *[1] * (x.rank - 3))
                others = [1] * (x.rank - 3)
                sizing = (
                    {"scale_factor": [scale, *others]}
                    if scale
                    else {"size": [static(size), *others]}
                )
                taken = F.interpolate(positions, mode=mode, **sizing)
                x = b.take(x, b.constant(taken.flatten(), torch.int64), axis=axis)
        return x

    return in_channels_last(b, x, x.rank - 2, layer)


@converts("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def nearest(b: CallBuilder, x: Value, sizes: object, scales: Scales) -> Value:
    return _nearest(b, x, scales, "nearest")


@converts(*(f"_upsample_nearest_exact{count}d.vec" for count in (1, 2, 3)))
def nearest_exact(b: CallBuilder, x: Value, sizes: object, scales: Scales) -> Value:
    return _nearest(b, x, scales, "nearest-exact")


def _cubic_taps(
    old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> Taps:
    positions = sample_positions(old, new, align_corners, factor, dtype)[:, None]
    near, steps = positions.floor().clamp(max=old - 1), torch.arange(-1, 3)
    distances = ((positions - near).clamp(0, 1) - steps).abs()
    inner = ((_CUBIC_SLOPE + 2) * distances - (_CUBIC_SLOPE + 3)) * distances**2 + 1
    outer = (((distances - 5) * distances + 8) * distances - 4) * _CUBIC_SLOPE
    weights = torch.where((steps == 0) | (steps == 1), inner, outer)
    return (near.long() + steps).clamp(0, old - 1), weights


def _antialiased_taps(
    mode: str, old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> Taps:
    """PyTorch resizes each unit vector: with 1 to show the weights, and with NaN the windows."""
    sizing = {"scale_factor": [1.0, factor]} if factor else {"size": [1, new]}

    def response(height: float) -> torch.Tensor:
        units = torch.full((old,), height, dtype=dtype).diag()[None, :, None]
        resized = F.interpolate(
            units, mode=mode, align_corners=align_corners, antialias=True, **sizing
        )
        return resized[0, :, 0].T

    is_read = response(torch.nan).isnan().int()
    starts, lengths = is_read.argmax(1), is_read.sum(1)
    places = (starts[:, None] + torch.arange(int(lengths.max()))).clamp(max=old - 1)
    return window_taps(starts, starts + lengths, response(1.0).gather(1, places))


_PLAIN_TAPS = {"bilinear": ops.linear_taps, "bicubic": _cubic_taps}


def _separable(
    b: CallBuilder,
    x: Value,
    align_corners: bool,
    scales: Scales,
    mode: str,
    antialias: bool = False,
) -> Value:
    if x.dtype == torch.uint8 and x.rank == 4:
        return resize_bytes(b, x, align_corners, scales, mode, antialias)
    decline_unless(x.dtype.is_floating_point)
    taps_of = partial(_antialiased_taps, mode) if antialias else _PLAIN_TAPS[mode]
    x = b.cast(x, weight_type(x))
    for axis in reversed(range(2, x.rank)):
        old, new = static(x.shape[axis]), static(b.result.shape[axis])
        factor = scales[axis - 2] if scales else None
        x = resample(b, x, axis, taps_of(old, new, align_corners, factor, x.dtype))
    return b.promote(x)


@converts("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def linear(b: CallBuilder, x: Value, sizes: object, align_corners: bool, scales: Scales) -> Value:
    space, resized = x.shape[2:], b.result.shape[2:]
    # A scale factor decides the sampling even where it is not the ratio of the rounded sizes.
    is_by_ratio = (
        align_corners
        or not scales
        or all(
            whole * scale.as_integer_ratio()[0] == size * scale.as_integer_ratio()[1]
            for whole, size, scale in zip(space, resized, scales, strict=True)
        )
    )
    # The runtime's kernel for other types would interpolate a signal along a height of 1 too.
    is_signal = x.rank == 3 and x.dtype != torch.float32 and x.type.is_static
    if x.rank == 5 or is_signal or not is_by_ratio or x.dtype == torch.uint8:
        return _separable(b, x, align_corners, scales, "bilinear")
    decline_unless(x.dtype.is_floating_point)
    image = b.unsqueeze(x, 2) if x.rank == 3 else x
    size = (1, *resized)[-2:]
    result = in_channels_last(
        b, image, 2, lambda x: b.resize_bilinear(x, size=size, align_corners=align_corners)
    )
    return b.reshape(result, b.result.shape)


@converts("upsample_bicubic2d.vec")
def bicubic(b: CallBuilder, x: Value, sizes: object, align_corners: bool, scales: Scales) -> Value:
    return _separable(b, x, align_corners, scales, "bicubic")


@converts("_upsample_bilinear2d_aa.vec")
def smooth_bilinear(
    b: CallBuilder, x: Value, sizes: object, align_corners: bool, scales: Scales
) -> Value:
    return _separable(b, x, align_corners, scales, "bilinear", antialias=True)


@converts("_upsample_bicubic2d_aa.vec")
def smooth_bicubic(
    b: CallBuilder, x: Value, sizes: object, align_corners: bool, scales: Scales
) -> Value:
    return _separable(b, x, align_corners, scales, "bicubic", antialias=True)


@converts("grid_sampler_2d.default")
def grid_sample(
    b: CallBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    """A coordinate that is not finite is replaced here, since kernels differ in what they read."""
    is_usable = b.equal(grid, grid) if padding == _BORDER else b.less(b.abs(grid), torch.inf)
    usable = b.where(is_usable, grid, _FAR_OUTSIDE if padding == _ZEROS else -1.0)
    overload = torch.ops.aten.grid_sampler_2d.default
    (result,) = b.keep(overload, x, usable, mode, padding, align_corners)
    if mode == _NEAREST or (mode == _LINEAR and padding != _ZEROS):
        return result
    # The weights of such a sample are NaN.
    return b.add(result, b.unsqueeze(b.squeeze(b.sum(b.mul(grid, 0.0), axes=[3]), 3), 1))
