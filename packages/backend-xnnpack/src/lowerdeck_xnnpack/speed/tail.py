"""Runs the last few output channels of a float layer as a layer of their own.

With AVX-512, the runtime has matrix kernels for 32 and for 16 output channels, and picks one for a
whole layer. If up to 16 channels are left after the last 32, it either computes a mostly empty tile
or uses the slower kernel throughout.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import blocks, direct
from lowerdeck_xnnpack.speed.cost import NARROW_TILE, WIDE_TILE, Processor

_LEAST_WEIGHTS_PER_OUTPUT = 64
"""With fewer products for each result, joining the parts always costs more than they save."""


def _sizes(filters: Sequence[int]) -> list[int]:
    left = filters[0] % WIDE_TILE
    return [filters[0] - left, left]


def has_tail(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution's output channels end in a part that suits the narrow kernel."""
    return math.prod(filters[1:]) >= _LEAST_WEIGHTS_PER_OUTPUT and ends_in_narrow_tile(filters)


def ends_in_narrow_tile(filters: Sequence[int]) -> bool:
    """Return whether a layer has 1 to 16 output channels beyond one or more tiles of 32."""
    whole, left = _sizes(filters)
    return whole > 0 and 0 < left <= NARROW_TILE


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    return blocks.time_in_parts(shape, filters, stride, processor, _sizes(filters))


def convolve_with_tail(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution as the concatenation of its whole tiles of channels, and the rest."""
    return blocks.convolve_in_parts(b, x, filters, bias, stride, padding, _sizes(filters.shape))
