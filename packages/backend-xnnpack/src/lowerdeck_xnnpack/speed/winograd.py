"""Runs convolutions with three taps by Winograd's minimal filtering, along one axis or both.

Along an axis, a tile of m results takes m + 2 products instead of 3m. Depthwise convolutions
compute the input transform, each transformed input is convolved with its transformed filter, and
additions compute the output transform.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Node, Value, with_size
from lowerdeck.passes import is_globally_pooled, may_receive_infinity
from lowerdeck_xnnpack.speed.cost import Processor
from lowerdeck_xnnpack.speed.direct import Padding

_TAPS = 3
_MOST_ADDED_WEIGHTS = 1 << 20
"""The most weights added to one layer: 4 MB. More would double a ResNet's file for little gain."""
_BIASED_PRODUCT = 1
"""The index of the product that carries the bias, since every output row adds it exactly once."""


@dataclass(frozen=True)
class _Transform:
    """Winograd's three transforms for one tile size. `rows` computes the output transform."""

    input_matrix: Sequence[Sequence[float]]
    filter_matrix: Sequence[Sequence[float]]
    rows: Callable[[Builder, Sequence[Value]], Sequence[Value]]
    sums: int
    """How many nodes `rows` makes."""


def _two_rows(b: Builder, p: Sequence[Value]) -> Sequence[Value]:
    return b.add(b.add(p[1], p[2]), p[0]), b.sub(b.sub(p[1], p[2]), p[3])


def _four_rows(b: Builder, p: Sequence[Value]) -> Sequence[Value]:
    near_even, near_odd = b.add(p[1], p[2]), b.sub(p[1], p[2])
    far_even, far_odd = b.add(p[3], p[4]), b.sub(p[3], p[4])
    return (
        b.add(b.add(near_even, far_even), p[0]),
        b.add(near_odd, b.mul(far_odd, 2.0)),
        b.add(near_even, b.mul(far_even, 4.0)),
        b.add(b.add(near_odd, b.mul(far_odd, 8.0)), p[5]),
    )


# The transforms by tile size. They interpolate at 0, 1, -1, then 2 and -2, and infinity.
_TRANSFORMS = {
    2: _Transform(
        [(1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)],
        [(1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)],
        _two_rows,
        sums=4,
    ),
    4: _Transform(
        [
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ],
        [
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ],
        _four_rows,
        sums=13,
    ),
}

Tiles = tuple[tuple[int, int], ...]
"""The axes to transform, each with its tile size."""


def spreads_no_infinity(conv: Node) -> bool:
    """Return whether an infinite input gives the same model outputs under Winograd's method.

    The method turns an infinity into a whole tile of NaN. That is harmless if earlier layers have
    already made it NaN, or if this layer does so in PyTorch too and a global pool follows.
    """
    x = conv.inputs[0]
    if not may_receive_infinity(x):
        return True
    return not may_receive_infinity(x, layers=1) and is_globally_pooled(conv.output)


def tilings(conv: Node) -> list[Tiles]:
    """Return each way to apply Winograd's method to a dense float convolution."""
    filters = conv.inputs[1].type.max_shape
    if set(conv.attrs.stride) != {1} or not conv.output.type.max_elements:
        return []
    choices = (
        [(), *(((axis, size),) for size in _TRANSFORMS if filters[axis] == _TAPS)]
        for axis in (2, 1)
    )
    # Rows come first, and so win a tie: their results are joined in longer runs.
    every = (rows + columns for columns, rows in itertools.product(*choices))
    return [each for each in every if each and _added_weights(filters, each) <= _MOST_ADDED_WEIGHTS]


def _added_weights(filters: Sequence[int], tiles: Tiles) -> float:
    growth = math.prod(len(_TRANSFORMS[size].filter_matrix) / _TAPS for _, size in tiles)
    return math.prod(filters) * (growth - 1)


def inner_shapes(
    shape: Sequence[int], filters: Sequence[int], tiles: Tiles
) -> tuple[Sequence[int], Sequence[int]]:
    """Return the result shape and the filter shape of each convolution that a tiling leaves."""
    shape, filters = list(shape), list(filters)
    for axis, size in tiles:
        shape[axis], filters[axis] = math.ceil(shape[axis] / size), 1
    return shape, filters


def time_of(
    shape: Sequence[int],
    filters: Sequence[int],
    tiles: Tiles,
    inner_time: Callable[[Sequence[int], Sequence[int]], float],
    processor: Processor,
) -> float:
    """Estimate the time of the convolution with this result shape, filter shape and tiling."""
    if not tiles:
        return inner_time(shape, filters)
    axis, size = tiles[0]
    transform = _TRANSFORMS[size]
    part, part_filters = inner_shapes(shape, filters, tiles[:1])
    input_time = processor.time_of_depthwise(math.prod(part[:3]), filters[3], taps=size)
    copies = size * (1 + bool(shape[axis] % size))
    moved = (3 * transform.sums + 2 * copies) * math.prod(part)
    sums = processor.time_of(moved=moved, nodes=transform.sums + copies)
    inner = time_of(part, part_filters, tiles[1:], inner_time, processor)
    return len(transform.input_matrix) * (input_time + inner) + sums


def convolve(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    padding: Padding,
    tiles: Tiles,
    inner: Callable[[Value, torch.Tensor, Value, Padding], Value],
    finish: Callable[[Value], Value] = lambda rows: rows,
) -> Value:
    """Build a convolution with a tiling, and apply the elementwise `finish` to its results.

    `inner` builds each convolution that remains, from its input, filters, bias and padding.
    """
    if not tiles:
        return finish(inner(x, filters, bias, padding))
    axis, size = tiles[0]
    transform, before = _TRANSFORMS[size], padding[axis - 1][0]
    length = x.type.max_shape[axis] + sum(padding[axis - 1]) - _TAPS + 1
    count = math.ceil(length / size)
    rest = tuple((0, 0) if each == axis else padding[each - 1] for each in (1, 2))
    taps, no_bias = filters.split(1, axis), b.constant(torch.zeros(len(filters)))
    products = [
        convolve(
            b,
            _transformed_input(b, x, axis, input_row, size, before, count),
            _combined(taps, filter_row),
            bias if index == _BIASED_PRODUCT else no_bias,
            rest,
            tiles[1:],
            inner,
        )
        for index, (input_row, filter_row) in enumerate(
            zip(transform.input_matrix, transform.filter_matrix, strict=True)
        )
    ]
    # Concatenated along the next axis, each tile's rows are in the result's memory order.
    joined = b.concat(*map(finish, transform.rows(b, products)), axis=axis + 1)
    whole = b.reshape(joined, with_size(products[0].shape, axis, count * size))
    return b.narrow(whole, axis, 0, length)


def _combined(taps: Sequence[torch.Tensor], factors: Sequence[float]) -> torch.Tensor:
    """Return a weighted sum of a filter's taps. It fuses no step, so every machine rounds alike."""
    terms = (tap * factor for tap, factor in zip(taps, factors, strict=True) if factor)
    return functools.reduce(torch.Tensor.add_, terms)


def _transformed_input(
    b: Builder,
    x: Value,
    axis: int,
    coefficients: Sequence[float],
    size: int,
    before: int,
    count: int,
) -> Value:
    """Combine the input rows of each of `count` tiles, skipping zero coefficients at the edges."""
    used = [index for index, factor in enumerate(coefficients) if factor]
    first, last = min(used[0], before), used[-1]
    step = math.gcd(*(index - first for index in used))
    taps, channels = (
        torch.tensor(coefficients[first : last + 1 : step]).float(),
        x.type.max_shape[3],
    )
    after = (count - 1) * size + last + 1 - before - x.type.max_shape[axis]
    along = slice(None, None, 1 if axis == 1 else -1)
    weight = b.constant(taps.repeat(channels, 1, 1, 1).movedim(3, axis).contiguous())
    return b.conv(
        x,
        weight,
        b.zero_bias(weight),
        stride=(size, 1)[along],
        padding=((before - first, max(after, 0)), (0, 0))[along],
        dilation=(step, 1)[along],
        groups=channels,
    )
