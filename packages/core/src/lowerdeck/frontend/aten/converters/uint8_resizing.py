"""Resizes `uint8` images exactly as PyTorch does: in fixed point, the width before the height."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aten.converters.taps import impulse_response
from lowerdeck.frontend.aten.registry import CallBuilder
from lowerdeck.ir import Builder, Dim, Value
from lowerdeck.ir.ops.movement import with_size

_WEIGHT_LIMIT = 1 << 15
_MOST_FRACTION_BITS = 22
"""The most fraction bits of a weight. There are fewer if one would reach `_WEIGHT_LIMIT`."""


@dataclass(frozen=True)
class _Filter:
    """A fixed-point filter along one axis."""

    taps: Sequence[tuple[Value, Value]]
    """For each tap, the position that each result reads, and its int32 weight."""
    unit: Value | int
    """The integer that represents a weight of 1."""


def resize_uint8(
    b: CallBuilder,
    image: Value,
    align_corners: bool,
    scales: Sequence[float] | None,
    mode: str,
    antialias: bool = False,
) -> Value:
    """Resize an NCHW image to the call's result shape, rounding to uint8 after each axis."""
    for axis in (3, 2):
        whole, size = image.shape[axis], b.result.shape[axis]
        scale = scales[axis - 2] if scales else None
        if whole == size:
            continue
        if isinstance(whole, int) and isinstance(size, int):
            options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
            ones = torch.ones(whole, dtype=torch.float64)
            filter = _fixed_filter(b, impulse_response(ones, size, scale, **options))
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
    for positions, weights in filter.taps:
        pixels = b.cast(b.take(image, positions, axis=axis), torch.int32)
        along_axis = b.reshape(weights, with_size((1,) * image.rank, axis, weights.shape[0]))
        total = b.add(b.mul(pixels, along_axis), total)
    return b.cast(b.clamp(b.floor_div(total, filter.unit), 0, 255), torch.uint8)


def _fixed_filter(b: Builder, weights: torch.Tensor) -> _Filter:
    """Round a [results, pixels] matrix of weights to fixed point, and keep its nonzero taps."""
    largest, bits = float(weights.max()), 0
    while bits < _MOST_FRACTION_BITS and int(0.5 + largest * (2 << bits)) < _WEIGHT_LIMIT:
        bits += 1
    steps = (weights * (1 << bits) + 0.5 * weights.sign()).to(torch.int32)
    positions = steps.abs().topk(int(steps.count_nonzero(1).max()), dim=1).indices
    taps = zip(positions.T, steps.gather(1, positions).T, strict=True)
    return _Filter([(b.constant(position), b.constant(step)) for position, step in taps], 1 << bits)


def _dynamic_linear_filter(
    b: Builder, whole: Dim, size: Dim, scale: float | None, align_corners: bool
) -> _Filter:
    """Compute a bilinear filter in the graph, for sizes that are known only at run time."""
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
    # One of the two weights is at least a half, so there are 14 or 15 fraction bits.
    largest = b.amax(b.maximum(taps[0][1], taps[1][1]), axes=[0])
    fits = b.less(b.add(b.mul(largest, _WEIGHT_LIMIT), 0.5), _WEIGHT_LIMIT)
    unit = b.where(fits, _WEIGHT_LIMIT, b.tensor(_WEIGHT_LIMIT // 2, torch.float64))
    return _Filter(
        [
            (b.cast(position, torch.int64), b.cast(b.add(b.mul(weight, unit), 0.5), torch.int32))
            for position, weight in taps
        ],
        b.cast(unit, torch.int32),
    )
