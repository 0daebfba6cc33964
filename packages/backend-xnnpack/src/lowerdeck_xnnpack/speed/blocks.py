"""Runs a float convolution with many weights as several, each for a block of output channels.

The runtime reads all of a layer's weights again for every few pixels. Those of a block stay in the
cache meanwhile.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import direct
from lowerdeck_xnnpack.speed.cost import WIDE_TILE, Processor

_WEIGHTS_PER_BLOCK = 1 << 17
"""512 kB, which the second-level cache of most processors holds."""
_LEAST_BLOCKS, _LEAST_PIXELS = 3, 16


def _channels_per_block(filters: Sequence[int]) -> int:
    return max(_WEIGHTS_PER_BLOCK // math.prod(filters[1:]) // WIDE_TILE, 1) * WIDE_TILE


def can_split(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution with this result shape reads many weights many times."""
    is_large = math.prod(filters) and filters[0] >= _LEAST_BLOCKS * _channels_per_block(filters)
    return bool(is_large) and math.prod(shape[:3]) >= _LEAST_PIXELS


def _sizes(filters: Sequence[int]) -> list[int]:
    size = _channels_per_block(filters)
    return [min(size, filters[0] - first) for first in range(0, filters[0], size)]


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    return time_in_parts(shape, filters, stride, processor, _sizes(filters))


def time_in_parts(
    shape: Sequence[int],
    filters: Sequence[int],
    stride: Sequence[int],
    processor: Processor,
    sizes: Sequence[int],
) -> float:
    """Estimate the time of `convolve_in_parts` for a convolution with this result shape."""
    parts = (
        direct.time_of((*shape[:3], size), (size, *filters[1:]), stride, processor)
        for size in sizes
    )
    runs = math.prod(shape[:3]) * len(sizes)
    return sum(parts) + processor.time_of_copies(math.prod(shape), runs)


def convolve_by_blocks(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution as the concatenation of one for each block of output channels."""
    return convolve_in_parts(b, x, filters, bias, stride, padding, _sizes(filters.shape))


def convolve_in_parts(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
    sizes: list[int],
) -> Value:
    """Build a convolution as the concatenation of ones with these numbers of output channels."""
    assert bias.data is not None
    parts = zip(filters.split(sizes), bias.data.split(sizes), strict=True)
    results = (direct.convolve(b, x, own, b.constant(each), stride, padding) for own, each in parts)
    return b.concat(*results, axis=3)
