"""Operators over images and signals. Data is channels-last: [batch, *space, channels].

Padding is a (before, after) pair for each spatial axis, and windows that overhang the padded
input are dropped.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir.dims import Shape
from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import operator, require
from lowerdeck.ir.ops.movement import Padding
from lowerdeck.ir.types import TensorType

Sizes = tuple[int, ...]


def channels_last_order(rank: int) -> tuple[int, ...]:
    """Return the transpose order from [batch, channels, *space] to [batch, *space, channels]."""
    return (0, *range(2, rank), 1)


def channels_first_order(rank: int) -> tuple[int, ...]:
    """Return the transpose order from [batch, *space, channels] to [batch, channels, *space]."""
    return (0, rank - 1, *range(1, rank - 1))


def window_counts(
    space: Shape, window: Shape, stride: Sequence[int], padding: Padding, dilation: Sequence[int]
) -> Shape:
    """Return the number of positions of a sliding window along each spatial axis."""
    axes = zip(space, window, stride, padding, dilation, strict=True)
    return tuple((n + sum(pad) - (k - 1) * d - 1) // s + 1 for n, k, s, pad, d in axes)


def _channels_first(x: torch.Tensor, padding: Padding = (), value: float = 0) -> torch.Tensor:
    sides = [side for pair in reversed(padding) for side in pair]
    return F.pad(x.movedim(-1, 1), sides, value=value) if any(sides) else x.movedim(-1, 1)


def _check_filter(x: TensorType, weight: TensorType, bias: TensorType, groups: int) -> None:
    require(x.dtype == weight.dtype == bias.dtype, "the operands differ in type")
    require(
        x.shape[-1] == weight.shape[-1] * groups, "the filter does not match the input's channels"
    )
    require(bias.shape == weight.shape[:1], "the bias does not match the filter")


def _conv_type(
    x: TensorType, weight: TensorType, bias: TensorType, *, groups: int, **geometry: Any
) -> TensorType:
    _check_filter(x, weight, bias, groups)
    space = window_counts(x.shape[1:-1], weight.shape[1:-1], **geometry)
    return x.with_shape((x.shape[0], *space, weight.shape[0]))


def _filter_taps(node: Node) -> int:
    return math.prod(node.inputs[1].type.max_shape[1:])


@operator(_conv_type, steps_per_element=_filter_taps)
def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> torch.Tensor:
    """Convolution: plain, grouped or depthwise.

    The filter is [outputs, *window, inputs per group].
    """
    zeros = [0] * len(stride)
    *_, columns = window_counts(x.shape[1:-1], weight.shape[1:-1], stride, padding, dilation)
    x, weight = _channels_first(x, padding), _channels_first(weight)
    if columns == 1:
        # For a result one column wide, torch's channels-last kernel can return garbage.
        x, weight = (each.clone(memory_format=torch.contiguous_format) for each in (x, weight))
    result = torch.convolution(x, weight, bias, stride, zeros, dilation, False, zeros, groups)
    return result.movedim(1, -1)


def _conv_transpose_type(
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> TensorType:
    _check_filter(x, weight, bias, groups)
    axes = zip(x.shape[1:-1], weight.shape[1:-1], stride, padding, dilation, strict=True)
    space = ((n - 1) * s + (k - 1) * d + 1 - sum(pad) for n, k, s, pad, d in axes)
    return x.with_shape((x.shape[0], *space, weight.shape[0]))


@operator(
    _conv_transpose_type,
    steps_per_element=lambda node: max(1, _filter_taps(node) // math.prod(node.attrs.stride)),
)
def conv_transpose(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> torch.Tensor:
    """Transposed convolution.

    The filter is [outputs, *window, inputs per group]. Padding crops the result, and a negative
    amount after an axis extends it.
    """
    zeros = [0] * len(stride)
    weight = _channels_first(weight).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    full = torch.convolution(
        _channels_first(x), weight, None, stride, zeros, dilation, True, zeros, groups
    )
    return F.pad(full, [-side for pair in reversed(padding) for side in pair]).movedim(1, -1) + bias


def _pool_type(
    x: TensorType, *, window: Sizes, stride: Sizes, padding: Padding, dilation: Sizes = (1, 1)
) -> TensorType:
    require(x.rank == 4, "a pool must be two-dimensional")
    space = window_counts(x.shape[1:-1], tuple(window), stride, padding, dilation)
    return x.with_shape((x.shape[0], *space, x.shape[-1]))


def _window_elements(node: Node) -> int:
    return math.prod(node.attrs.window)


@operator(_pool_type, steps_per_element=_window_elements)
def max_pool(
    x: torch.Tensor, *, window: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> torch.Tensor:
    """Maximum of each 2-D window."""
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    # On channels-last integers, torch keeps positions in the data's type, which may overflow.
    widened = x if x.is_floating_point() else x.long()
    peaks = torch.max_pool2d(_channels_first(widened, padding, least), window, stride, 0, dilation)
    return peaks.movedim(1, -1).to(x.dtype)


@operator(_pool_type, steps_per_element=_window_elements)
def avg_pool(x: torch.Tensor, *, window: Sizes, stride: Sizes, padding: Padding) -> torch.Tensor:
    """Mean of each 2-D window, with padding left out of the count."""
    total, count = (
        F.avg_pool2d(_channels_first(tensor, padding), list(window), list(stride))
        for tensor in (x, torch.ones_like(x[:1, ..., :1]))
    )
    return (total / count).movedim(1, -1)


def sampling(old: int, new: int, align_corners: bool) -> tuple[int, int, int]:
    """Return the sampling grid of a resized axis as (phases, step, offset), in lowest terms.

    Sample `i` lies at the input coordinate (i * step + offset) / phases.
    """
    if not align_corners:
        phases, step, offset = 2 * new, 2 * old, old - new
    else:
        phases, step, offset = (new - 1, old - 1, 0) if new > 1 else (1, 1, 0)
    common = math.gcd(phases, step, offset)
    return phases // common, step // common, offset // common


def _resize_type(x: TensorType, *, size: Shape, align_corners: bool) -> TensorType:
    require(x.rank == 4, "a resize must be two-dimensional")
    return x.with_shape((x.shape[0], *size, x.shape[-1]))


@operator(_resize_type, steps_per_element=lambda node: 4)
def resize_bilinear(x: torch.Tensor, *, size: Sizes, align_corners: bool) -> torch.Tensor:
    """Bilinear resize, sampling by the ratio of the sizes."""
    resized = F.interpolate(
        _channels_first(x), list(size), mode="bilinear", align_corners=align_corners
    )
    return resized.movedim(1, -1)
