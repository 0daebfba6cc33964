"""Resampling along one axis, into which import decomposes resizes and adaptive pools."""

import torch

from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import operator, require
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.ir.types import TensorType

Taps = tuple[torch.Tensor, torch.Tensor]
"""The input indices that each result reads, and their weights. Both are [results, taps]."""


def _resample_type(
    x: TensorType, indices: TensorType, weights: TensorType, *, axis: int, averages: bool
) -> TensorType:
    require(
        indices.rank == 2 and indices.shape == weights.shape, "the weights do not match the indices"
    )
    return x.with_shape(with_size(x.shape, axis, indices.shape[0]))


def _tap_count(node: Node) -> int:
    return node.inputs[1].type.max_shape[1]


@operator(_resample_type, steps_per_element=_tap_count)
def resample(
    x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, *, axis: int, averages: bool
) -> torch.Tensor:
    """Compute each result along one axis as a weighted sum of the elements at constant indices.

    With `averages`, each sum is divided by the sum of its weights. An infinity or NaN reaches
    exactly the results that list its index, even with a weight of zero.
    """
    sums = (x.movedim(axis, -1)[..., indices] * weights).sum(-1)
    return (sums / weights.sum(-1) if averages else sums).movedim(-1, axis).to(x.dtype)


def sample_positions(
    old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> torch.Tensor:
    """Return the input coordinate of each sample of a resized axis, rounded as in PyTorch."""
    samples = torch.arange(new, dtype=torch.float64)
    if align_corners:
        step = torch.tensor(old - 1, dtype=dtype) / max(new - 1, 1)
        return (samples * step).to(dtype)
    step = torch.tensor(1 / factor, dtype=dtype) if factor else torch.tensor(old, dtype=dtype) / new
    return ((samples + 0.5) * step - 0.5).to(dtype)


def linear_taps(
    old: int, new: int, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> Taps:
    """Return the indices and weights of the two neighbours of each sample of a linear resize."""
    if old == new:
        # PyTorch then ignores the factor, and reads each element twice.
        indices = torch.arange(old)[:, None].repeat(1, 2)
        return indices, torch.tensor([1.0, 0.0], dtype=dtype).repeat(old, 1)
    positions = sample_positions(old, new, align_corners, factor, dtype).clamp(min=0)[:, None]
    near = positions.floor().clamp(max=old - 1)
    fraction = (positions - near).clamp(max=1)
    indices = (near.long() + torch.arange(2)).clamp(max=old - 1)
    return indices, torch.cat([1 - fraction, fraction], 1)
