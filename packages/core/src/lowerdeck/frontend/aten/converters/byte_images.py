"""Resizes `uint8` images exactly as PyTorch does: in fixed point, the width before the height."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aten.registry import CallBuilder
from lowerdeck.ir import Builder, Dim, Value
from lowerdeck.ir.ops.movement import with_size

_WEIGHT_LIMIT = 1 << 15
_MOST_FRACTION_BITS = 22
"""Weights get as many fraction bits as keep the largest below `_WEIGHT_LIMIT`, up to this many."""


@dataclass(frozen=True)
class _Filter:
    taps: Sequence[tuple[Value, Value]]
    """For each tap, the place that each result reads, and its int32 weight."""
    unit: Value | int
    """The integer that stands for a weight of 1."""


def resize_bytes(
    b: CallBuilder,
    image: Value,
    align_corners: bool,
    scales: Sequence[float] | None,
    mode: str,
    antialias: bool = False,
) -> Value:
    """Resize an NCHW image to the call's result, rounding to bytes after each axis."""
    for axis in (3, 2):
        whole, size = image.shape[axis], b.result.shape[axis]
        scale = scales[axis - 2] if scales else None
        if whole == size:
            continue
        if isinstance(whole, int) and isinstance(size, int):
            filter = _fixed_filter(b, _weights(whole, size, scale, align_corners, mode, antialias))
        elif mode == "bilinear" and not antialias:
            filter = _dynamic_linear_filter(b, whole, size, scale, align_corners)
        else:
            raise UnsupportedError(
                "A uint8 image of dynamic size can be resized only by `nearest`, or by `bilinear` "
                f"without antialiasing.\n  {b.origin}\n  Make its height and width static."
            )
        image = _apply(b, image, axis, filter)
    return image


def _apply(b: Builder, image: Value, axis: int, filter: _Filter) -> Value:
    total = b.floor_div(b.tensor(filter.unit, torch.int32), 2)
    for places, weights in filter.taps:
        pixels = b.cast(b.take(image, places, axis=axis), torch.int32)
        along_axis = b.reshape(weights, with_size((1,) * image.rank, axis, weights.shape[0]))
        total = b.add(b.mul(pixels, along_axis), total)
    return b.cast(b.clamp(b.floor_div(total, filter.unit), 0, 255), torch.uint8)


def _weights(
    whole: int, size: int, scale: float | None, align_corners: bool, mode: str, antialias: bool
) -> torch.Tensor:
    """The weight of each pixel in each result, as a [size, whole] matrix."""
    impulses = torch.eye(whole, dtype=torch.float64)[None, :, None]
    sizing = {"scale_factor": [1.0, scale]} if scale else {"size": [1, size]}
    resized = F.interpolate(
        impulses, mode=mode, align_corners=align_corners, antialias=antialias, **sizing
    )
    return resized[0, :, 0].T


def _fixed_filter(b: Builder, weights: torch.Tensor) -> _Filter:
    largest, bits = float(weights.max()), 0
    while bits < _MOST_FRACTION_BITS and int(0.5 + largest * (2 << bits)) < _WEIGHT_LIMIT:
        bits += 1
    steps = (weights * (1 << bits) + 0.5 * weights.sign()).to(torch.int32)
    places = steps.abs().topk(int(steps.count_nonzero(1).max()), dim=1).indices
    taps = zip(places.T, steps.gather(1, places).T, strict=True)
    return _Filter([(b.constant(place), b.constant(step)) for place, step in taps], 1 << bits)


def _dynamic_linear_filter(
    b: Builder, whole: Dim, size: Dim, scale: float | None, align_corners: bool
) -> _Filter:
    """Bilinear weights for sizes that are known only at run time."""
    results = b.cast(b.iota(size=size), torch.float64)
    last = b.tensor(whole - 1, torch.float64)
    if align_corners:
        sources = b.mul(results, b.div(last, b.maximum(b.tensor(size - 1, torch.float64), 1)))
    else:
        stride = 1 / scale if scale else b.div(b.tensor(whole, torch.float64), size)
        sources = b.sub(b.mul(b.add(results, 0.5), stride), 0.5)
    sources = b.minimum(b.maximum(sources, 0), last)
    below = b.floor(sources)
    fraction = b.sub(sources, below)
    taps = (below, b.sub(1, fraction)), (b.minimum(b.add(below, 1), last), fraction)
    # One of two weights is at least a half, so there are 14 or 15 fraction bits.
    largest = b.amax(b.maximum(taps[0][1], taps[1][1]), axes=[0])
    fits = b.less(b.add(b.mul(largest, _WEIGHT_LIMIT), 0.5), _WEIGHT_LIMIT)
    unit = b.where(fits, _WEIGHT_LIMIT, b.tensor(_WEIGHT_LIMIT // 2, torch.float64))
    return _Filter(
        [
            (b.cast(place, torch.int64), b.cast(b.add(b.mul(weight, unit), 0.5), torch.int32))
            for place, weight in taps
        ],
        b.cast(unit, torch.int32),
    )
