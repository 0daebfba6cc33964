"""Runs a float convolution with many weights as several, each for a block of output channels.

The runtime reads all of a layer's weights again for every few pixels. Those of a block stay in the
cache meanwhile.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import patches
from lowerdeck_xnnpack.speed.cost import Processor

_WEIGHTS_PER_BLOCK = 1 << 17
"""512 kB, which the second-level cache of most processors holds."""
_CHANNEL_STEP = 32
"""A block has a multiple of this many channels, which the widest kernels compute at once."""
_LEAST_BLOCKS, _LEAST_PIXELS = 3, 16


def _channels_per_block(filters: Sequence[int]) -> int:
    return max(_WEIGHTS_PER_BLOCK // math.prod(filters[1:]) // _CHANNEL_STEP, 1) * _CHANNEL_STEP


def can_split(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution with this result shape reads many weights many times."""
    is_large = math.prod(filters) and filters[0] >= _LEAST_BLOCKS * _channels_per_block(filters)
    return bool(is_large) and math.prod(shape[:3]) >= _LEAST_PIXELS


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    channels, pixels = _channels_per_block(filters), math.prod(shape[:3])
    count = filters[0] / channels
    block = patches.time_without(
        (*shape[:3], channels), (channels, *filters[1:]), stride, processor
    )
    joining = processor.time_of_copies(math.prod(shape), pixels * math.ceil(count))
    return count * block + joining


def convolve_by_blocks(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: patches.Padding,
) -> Value:
    """Build a convolution as the concatenation of one for each block of output channels."""
    assert bias.data is not None
    size = _channels_per_block(filters.shape)
    geometry = {"stride": stride, "padding": padding, "dilation": (1, 1), "groups": 1}
    blocks = zip(filters.split(size), bias.data.split(size), strict=True)
    return b.concat(*(b.conv(x, *map(b.constant, each), **geometry) for each in blocks), axis=3)
