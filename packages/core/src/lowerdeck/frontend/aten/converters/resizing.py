"""Interpolation and grid sampling, in which each result reads the same elements as in PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.frontend.aten.converters.convolution import in_channels_last
from lowerdeck.frontend.aten.converters.taps import (
    antialiased_taps,
    cubic_taps,
    resample,
    weight_type,
)
from lowerdeck.frontend.aten.converters.uint8_resizing import resize_uint8
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, static
from lowerdeck.ir import Value
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.ir.ops.resampling import linear_taps

Scales = Sequence[float] | None

# The modes and paddings of `grid_sample`.
_LINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1
_FAR_OUTSIDE = -9.0


def _nearest(b: CallBuilder, x: Value, sizes: object, scales: Scales, mode: str) -> Value:
    """Resize by repeating elements for a whole factor, and else by gathering them."""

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
                others = [1] * (x.rank - 3)
                positions = torch.arange(float(static(whole))).view(1, 1, -1, *others)
                sizing: dict[str, Any] = {"scale_factor": [scale, *others]}
                if not scale:
                    sizing = {"size": [static(size), *others]}
                taken = F.interpolate(positions, mode=mode, **sizing)
                x = b.take(x, b.constant(taken.flatten(), torch.int64), axis=axis)
        return x

    return in_channels_last(b, x, x.rank - 2, layer)


for _count in (1, 2, 3):
    converts(f"upsample_nearest{_count}d.vec")(partial(_nearest, mode="nearest"))
    converts(f"_upsample_nearest_exact{_count}d.vec")(partial(_nearest, mode="nearest-exact"))


_PLAIN_TAPS = {"bilinear": linear_taps, "bicubic": cubic_taps}


def _separable(
    b: CallBuilder,
    x: Value,
    sizes: object,
    align_corners: bool,
    scales: Scales,
    mode: str,
    antialias: bool = False,
) -> Value:
    """Resize one axis at a time, with taps that are computed at compile time."""
    if x.dtype == torch.uint8 and x.rank == 4:
        return resize_uint8(b, x, align_corners, scales, mode, antialias)
    decline_unless(x.dtype.is_floating_point)
    taps_of = partial(antialiased_taps, mode) if antialias else _PLAIN_TAPS[mode]
    x = b.cast(x, weight_type(x))
    for axis in reversed(range(2, x.rank)):
        old, new = static(x.shape[axis]), static(b.result.shape[axis])
        factor = scales[axis - 2] if scales else None
        x = resample(b, x, axis, taps_of(old, new, align_corners, factor, x.dtype))
    return b.promote(x)


@converts("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def linear(b: CallBuilder, x: Value, sizes: object, align_corners: bool, scales: Scales) -> Value:
    space, resized = x.shape[2:], b.result.shape[2:]
    # PyTorch samples by the scale factor, even where that is not the ratio of the rounded sizes.
    is_by_ratio = (
        align_corners
        or not scales
        or all(
            whole * scale.as_integer_ratio()[0] == size * scale.as_integer_ratio()[1]
            for whole, size, scale in zip(space, resized, scales, strict=True)
        )
    )
    # For types other than float32, the runtime's 2-D kernel would also interpolate a 1-D signal
    # along its height of 1.
    is_signal = x.rank == 3 and x.dtype != torch.float32 and x.type.is_static
    if x.rank == 5 or is_signal or not is_by_ratio or x.dtype == torch.uint8:
        return _separable(b, x, sizes, align_corners, scales, "bilinear")
    decline_unless(x.dtype.is_floating_point)
    image = b.unsqueeze(x, 2) if x.rank == 3 else x
    size = (1, *resized)[-2:]
    result = in_channels_last(
        b, image, 2, lambda x: b.resize_bilinear(x, size=size, align_corners=align_corners)
    )
    return b.reshape(result, b.result.shape)


converts("upsample_bicubic2d.vec")(partial(_separable, mode="bicubic"))
converts("_upsample_bilinear2d_aa.vec")(partial(_separable, mode="bilinear", antialias=True))
converts("_upsample_bicubic2d_aa.vec")(partial(_separable, mode="bicubic", antialias=True))


@converts("grid_sampler_2d.default")
def grid_sample(
    b: CallBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    """Replace non-finite coordinates first, because kernels differ in what they read for those."""
    is_usable = b.equal(grid, grid) if padding == _BORDER else b.less(b.abs(grid), torch.inf)
    usable = b.where(is_usable, grid, _FAR_OUTSIDE if padding == _ZEROS else -1.0)
    overload = torch.ops.aten.grid_sampler_2d.default
    (result,) = b.keep(overload, x, usable, mode, padding, align_corners)
    if mode == _NEAREST or (mode == _LINEAR and padding != _ZEROS):
        return result
    # In PyTorch, a non-finite coordinate has NaN weights. Multiplying it by 0 restores that NaN.
    return b.add(result, b.unsqueeze(b.squeeze(b.sum(b.mul(grid, 0.0), axes=[3]), 3), 1))
