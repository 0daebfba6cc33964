"""Runs a dense float convolution as one node, on the runtime's own kernel."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed.cost import Processor

Padding = tuple[tuple[int, int], ...]


def has_window(filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution has several taps or a stride, and so is not pointwise."""
    return {*filters[1:3], *stride} != {1}


def time_of(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of a convolution with this result shape."""
    return processor.time_of_convolution(math.prod(shape[:3]), filters, has_window(filters, stride))


def convolve(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int] = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
) -> Value:
    """Build a convolution as one node, without groups or dilation."""
    weight = b.constant(filters)
    return b.conv(x, weight, bias, stride=stride, padding=padding, dilation=(1, 1), groups=1)
