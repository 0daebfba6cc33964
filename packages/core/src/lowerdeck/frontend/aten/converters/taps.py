"""Computes *taps* for `resample` nodes: the positions that each result reads, with weights."""

from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Value
from lowerdeck.ir.ops.resampling import Taps, sample_positions

_CUBIC_SLOPE = -0.75


def resample(b: Builder, x: Value, axis: int, taps: Taps, averages: bool = False) -> Value:
    """Apply taps along one axis."""
    return b.resample(x, *map(b.constant, taps), axis=axis, averages=averages)


def weight_type(x: Value) -> torch.dtype:
    """Return the type in which PyTorch computes the weights for `x`: float32 or float64."""
    return torch.promote_types(x.dtype, torch.float32)


def window_taps(starts: torch.Tensor, stops: torch.Tensor, weights: torch.Tensor) -> Taps:
    """Return the taps of windows of unequal length. `weights` has a padded row for each window.

    A short window repeats its last position. The repeats share that position's weight, as a half, a
    quarter and so on, because a weight of zero would turn an infinity there into NaN.
    """
    offsets, last = torch.arange(weights.shape[1]), (stops - starts - 1)[:, None]
    repeats = offsets - last
    halvings = torch.where(repeats < 0, 0, (repeats + 1).minimum(repeats[:, -1:]))
    kept = offsets.minimum(last)
    return starts[:, None] + kept, weights.gather(1, kept) * 0.5**halvings


def cubic_taps(
    old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> Taps:
    positions = sample_positions(old, new, align_corners, factor, dtype)[:, None]
    near, steps = positions.floor().clamp(max=old - 1), torch.arange(-1, 3)
    distances = ((positions - near).clamp(0, 1) - steps).abs()
    inner = ((_CUBIC_SLOPE + 2) * distances - (_CUBIC_SLOPE + 3)) * distances**2 + 1
    outer = (((distances - 5) * distances + 8) * distances - 4) * _CUBIC_SLOPE
    weights = torch.where((steps == 0) | (steps == 1), inner, outer)
    return (near.long() + steps).clamp(0, old - 1), weights


def antialiased_taps(
    mode: str, old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> Taps:
    """Measure the taps of an antialiased resize. The response to NaN shows each window's extent."""
    options = {"mode": mode, "align_corners": align_corners, "antialias": True}
    weights = impulse_response(torch.ones(old, dtype=dtype), new, factor, **options)
    nans = impulse_response(torch.full((old,), torch.nan, dtype=dtype), new, factor, **options)
    is_read = nans.isnan().int()
    starts, lengths = is_read.argmax(1), is_read.sum(1)
    positions = (starts[:, None] + torch.arange(int(lengths.max()))).clamp(max=old - 1)
    return window_taps(starts, starts + lengths, weights.gather(1, positions))


def impulse_response(
    heights: torch.Tensor, new: int, factor: float | None, **options: Any
) -> torch.Tensor:
    """Have PyTorch resize one impulse for each of `heights`, and return a [new, old] matrix."""
    sizing = {"scale_factor": [1.0, factor]} if factor else {"size": [1, new]}
    resized: torch.Tensor = F.interpolate(heights.diag()[None, :, None], **sizing, **options)
    return resized[0, :, 0].T
