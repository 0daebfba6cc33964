"""Resizing. Where the IR has no operator, PyTorch itself is asked which samples it would take."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from lowerdeck.frontend.converters.convolution import in_channels_last
from lowerdeck.frontend.registry import CallBuilder, converts, decline_unless, static
from lowerdeck.ir import Builder, Value
from lowerdeck.ir.ops.movement import with_size

Scales = Sequence[float] | None


def resample(
    b: Builder, x: Value, axis: int, linear_map: Callable[[torch.Tensor], torch.Tensor]
) -> Value:
    """Apply along one axis a linear map, given as a function on [1, rows, length] tensors."""
    identity = torch.eye(static(x.shape[axis]), dtype=torch.promote_types(x.dtype, torch.float32))
    weight = b.constant(linear_map(identity[None])[0].T, x.dtype)
    return b.swap_axes(b.linear(b.swap_axes(x, axis, x.rank - 1), weight), axis, x.rank - 1)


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


def _separable(
    b: CallBuilder,
    x: Value,
    align_corners: bool,
    scales: Scales,
    mode: str,
    antialias: bool = False,
) -> Value:
    decline_unless(x.dtype.is_floating_point)

    def along(axis: int) -> Callable[[torch.Tensor], torch.Tensor]:
        sizing = (
            {"scale_factor": [1.0, scales[axis - 2]]}
            if scales
            else {"size": [1, static(b.result.shape[axis])]}
        )
        return lambda rows: F.interpolate(
            rows[:, :, None], mode=mode, align_corners=align_corners, antialias=antialias, **sizing
        )[:, :, 0]

    for axis in range(2, x.rank):
        x = resample(b, x, axis, along(axis))
    return x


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
    if x.rank == 5 or not is_by_ratio:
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
