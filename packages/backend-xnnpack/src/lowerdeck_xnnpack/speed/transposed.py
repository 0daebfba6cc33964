"""Runs a float convolution with many weights and few pixels as its filters times its patches.

The runtime reads a layer's weights from memory for its first few pixels, and computes little
meanwhile. As the left operand they are read between the products, which hides the wait.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import direct, patches
from lowerdeck_xnnpack.speed.cost import Processor

_LEAST_WEIGHTS = 1 << 17
_LEAST_PIXELS, _MOST_PIXELS = 16, 256
_PIXELS_PER_TILE = 32
_MOVES = 13
"""Packing the patches and transposing the result each cost as much as this many plain copies."""


def can_transpose(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution with this result shape may be bound by reading its weights."""
    has_few_pixels = _LEAST_PIXELS <= math.prod(shape[:3]) <= _MOST_PIXELS
    return has_few_pixels and math.prod(filters) >= _LEAST_WEIGHTS


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    weights, pixels = math.prod(filters), math.prod(shape[:3])
    products = weights * math.ceil(pixels / _PIXELS_PER_TILE) * _PIXELS_PER_TILE
    moved = _MOVES * pixels * (weights // filters[0] + filters[0])
    copying = patches.time_of_copying(shape, filters, stride, processor)
    # The products hide about half of the wait for the weights.
    return processor.time_of(products, moved, weights / 2, nodes=3) + copying


def multiply_transposed(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution as a matrix product with a row for each filter, and a transpose."""
    assert bias.data is not None
    x = patches.copy_patches(b, x, filters.shape[1:3], stride, padding)
    by_filter = b.matmul(b.constant(filters.flatten(1)), b.flatten(x, 0, 3), transpose_b=True)
    y = b.reshape(b.swap_axes(by_filter, 0, 1), (*x.shape[:3], len(filters)))
    return b.add(y, bias) if bias.data.any() else y
