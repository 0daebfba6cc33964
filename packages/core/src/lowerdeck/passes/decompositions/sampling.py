"""Decompositions of `grid_sample` and of max pools with indices into lookups."""

import functools
import itertools

import torch

from lowerdeck.ir import Builder, Node, Value, dims
from lowerdeck.ir.ops.aten_call import fill_operands
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.rewriting import Replacement, only_in_float

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75
MAX_POOLS = (
    "max_pool2d_with_indices", "max_pool3d_with_indices",
    "adaptive_max_pool2d", "adaptive_max_pool3d",
)  # fmt: skip


def max_pool_with_indices(b: Builder, node: Node, may_hold_nan: bool) -> Replacement:
    """Compute the values and the indices of a max pool, by gathering each window."""
    windows = _windows(node)
    if not all(map(all, windows)):
        return None
    x, result = node.inputs[0], node.output
    first, table = x.rank - len(windows), torch.zeros(1, 1, dtype=torch.int64)
    for size, spans in zip(x.type.max_shape[first:], windows, strict=True):
        # A short window repeats its last position, which changes neither maximum nor index.
        taps = range(max(map(len, spans)))
        positions = torch.tensor(
            [[span[min(tap, len(span) - 1)] for tap in taps] for span in spans]
        )
        table = (table[:, None, :, None] * size + positions[None, :, None]).flatten(2).flatten(0, 1)
    planes = b.flatten(b.flatten(x, first), 0, first)
    starts = b.constant(torch.arange(len(table))[:, None] * table.shape[1])

    def first_peak(table: torch.Tensor) -> tuple[Value, Value]:
        covered = b.take(planes, b.constant(table), axis=1)
        position = b.add(b.argmax(covered, axes=[2]), starts)
        return b.amax(covered, axes=[2]), b.take(b.constant(table.flatten()), position, axis=0)

    peaks, indices = first_peak(table)
    if may_hold_nan:
        # PyTorch's pools return the first of equal numbers, but the last of several NaNs.
        indices = b.where(b.equal(peaks, peaks), indices, first_peak(table.flip(1))[1])
    return b.reshape(peaks, result.shape), b.reshape(indices, result.shape)


def _windows(node: Node) -> list[list[range]]:
    """Return, for each axis of a max pool, the input positions that each result covers."""
    arguments = fill_operands(node.attrs.arguments, node.inputs)
    _, *geometry = arguments.values()
    count = len(geometry[0])
    sizes = node.inputs[0].type.max_shape[-count:], node.output.type.max_shape[-count:]
    if "output_size" in arguments:
        return [
            [range(i * whole // size, -(-(i + 1) * whole // size)) for i in range(size)]
            for whole, size in zip(*sizes, strict=True)
        ]
    return [
        [
            range(max(start, start % dilation), min(start + window * dilation, whole), dilation)
            for start in range(-padding, results * stride - padding, stride)
        ]
        for whole, results, window, stride, padding, dilation in zip(
            *sizes, *geometry[:4], strict=True
        )
    ]


@rewrite_call(*MAX_POOLS)
def pool_indices_by_lookup(b: Builder, node: Node, x: Value, *_: object) -> Replacement:
    """Compute a max pool's indices by `argmax` over a copy of each window. For floats, a reversed
    copy finds the last NaN.
    """
    return max_pool_with_indices(b, node, may_hold_nan=x.dtype.is_floating_point)


def _inside(b: Builder, position: Value, size: int, padding: int, align_corners: bool) -> Value:
    """Move a coordinate into the image, as the padding mode of `grid_sample` prescribes."""
    if padding == _ZEROS:
        return position
    edge, span = (0.0, size - 1.0) if align_corners else (-0.5, float(size))
    if padding == _REFLECTION and span:
        shifted = b.sub(position, edge)
        nearest_turn = b.mul(b.floor(b.add(b.div(shifted, 2 * span), 0.5)), 2 * span)
        position = b.add(b.abs(b.sub(shifted, nearest_turn)), edge)
    return b.clamp(position, 0.0, size - 1.0)


def _cubic_weight(b: Builder, distance: Value, is_near: bool) -> Value:
    a = _CUBIC_SLOPE
    first, *others = (a + 2, -a - 3, 0.0, 1.0) if is_near else (a, -5 * a, 8 * a, -4 * a)
    weight = b.tensor(first, distance.dtype)
    for coefficient in others:
        weight = b.add(b.mul(weight, distance), coefficient)
    return weight


def _taps(
    b: Builder, position: Value, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Value, Value]]:
    """Return the index and the weight of each element that a sample reads along one axis.

    A position outside the image gets the index `size`, where the caller puts a zero.
    """
    inside = functools.partial(_inside, b, size=size, padding=padding, align_corners=align_corners)
    position = b.add(b.mul(position, (size - align_corners) / 2), (size - 1) / 2)
    position = position if mode == _CUBIC else inside(position)
    floor = b.floor(position)
    rest = b.sub(position, floor)
    if mode == _NEAREST:
        taps = [(b.round(position), b.tensor(1, position.dtype))]
    elif mode == _LINEAR:
        taps = [(floor, b.sub(1.0, rest)), (b.add(floor, 1.0), rest)]
    else:
        taps = [
            (inside(b.add(floor, step)), _cubic_weight(b, b.abs(b.sub(rest, step)), step in (0, 1)))
            for step in range(-1, 3)
        ]
    found = []
    for tap, weight in taps:
        is_inside = b.logical_and(b.less_equal(0.0, tap), b.less(tap, float(size)))
        found.append((b.cast(b.where(is_inside, tap, float(size)), torch.int64), weight))
    return found


@only_in_float
@rewrite_call("grid_sampler_2d", "grid_sampler_3d")
def grid_sample_by_lookups(
    b: Builder, node: Node, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Replacement:
    """Compute `grid_sample` as a weighted sum of one lookup for each neighbour of a sample."""
    if x.dtype not in (torch.float32, torch.float64):
        return None
    batch, _, *space = x.type.max_shape
    # Samples outside read this padding: a zero weight on an infinite edge element would give NaN.
    padded = b.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(space)])
    rows = b.flatten(b.swap_axes(b.flatten(padded, 2), 1, 2), 0, 2)
    points = b.reshape(grid, (batch, dims.product(grid.shape[1:-1]), len(space)))
    # The grid lists the last axis first.
    per_axis = [
        _taps(b, b.select(points, 2, len(space) - 1 - axis), size, mode, padding, align_corners)
        for axis, size in enumerate(space)
    ]
    terms = []
    for corner in itertools.product(*per_axis):
        row = b.constant(torch.arange(batch)[:, None])
        for size, (index, _) in zip(space, corner, strict=True):
            row = b.add(b.mul(row, size + 1), index)
        weight = functools.reduce(b.mul, (weight for _, weight in corner))
        terms.append(b.mul(b.take(rows, row, axis=0), b.unsqueeze(weight, 2)))
    return b.reshape(b.swap_axes(functools.reduce(b.add, terms), 1, 2), node.output.shape)
