"""Decompositions of `sort` and `topk` into comparisons. NaN is greatest, and ties are stable."""

from collections.abc import Iterator

import torch

from lowerdeck.ir import Builder, Node, Value
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.decompositions.lookups import along, gather, positions
from lowerdeck.passes.rewriting import Replacement


def _exceeds(b: Builder, x: Value, y: Value) -> Value:
    """Compute x > y, with NaN greater than every number."""
    if not x.dtype.is_floating_point:
        return b.less(y, x)
    return b.logical_and(b.logical_not(b.less_equal(x, y)), b.equal(y, y))


def _network(length: int) -> Iterator[torch.Tensor]:
    """Yield each position's partner in each round of a bitonic sort, or itself if it has none."""
    order = torch.arange(length)
    for level in range((length - 1).bit_length()):
        for flipped_bits in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level)))):
            partners = order ^ flipped_bits
            yield torch.where(partners < length, partners, order)


def _by_network(b: Builder, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    """Sort with a bitonic network, and return the values and their indices."""
    length = x.type.max_shape[axis]
    indices = b.broadcast(positions(b, x, axis), x.shape)
    for partners in _network(length):
        other, other_indices = (b.take(v, b.constant(partners), axis=axis) for v in (x, indices))
        wins, loses = _exceeds(b, x, other), _exceeds(b, other, x)
        wins, loses = (wins, loses) if descending else (loses, wins)
        goes_later = b.logical_or(
            loses, b.logical_and(b.logical_not(wins), b.less(other_indices, indices))
        )
        is_later = along(b, b.constant(partners < torch.arange(length)), x, axis)
        swaps = b.not_equal(goes_later, is_later)
        x, indices = b.where(swaps, other, x), b.where(swaps, other_indices, indices)
    return x, indices


def _by_rounds(b: Builder, x: Value, count: int, axis: int, largest: bool) -> tuple[Value, Value]:
    """Select the top `count` elements and their indices, one in each round."""
    length, order = x.shape[axis], positions(b, x, axis)
    is_nan = b.not_equal(x, x)
    numbers = b.where(is_nan, torch.inf if x.dtype.is_floating_point else 0, x)
    best_of, worst_of = (b.amax, b.amin) if largest else (b.amin, b.amax)
    worst = worst_of(numbers, axes=[axis])
    # Among equal numbers the least rank wins. Ranks tell NaN from the infinity that replaced it.
    ranks = b.where(b.logical_not(is_nan) if largest else is_nan, b.add(order, length), order)
    is_left, chosen = b.full(x.shape, True, torch.bool), []
    for _ in range(count):
        left = b.where(is_left, numbers, worst)
        is_best = b.logical_and(is_left, b.equal(left, best_of(left, axes=[axis])))
        rank = b.amin(b.where(is_best, ranks, 2 * length), axes=[axis])
        is_left = b.logical_and(is_left, b.not_equal(ranks, rank))
        chosen.append(b.where(b.less(rank, length), rank, b.sub(rank, length)))
    indices = b.concat(*chosen, axis=axis)
    return gather(b, x, axis, indices), indices


@rewrite_call("sort.stable")
def sort_by_network(
    b: Builder, node: Node, x: Value, stable: bool, axis: int, descending: bool
) -> Replacement:
    """Compute `sort` with a bitonic network: about log2(n)^2 / 2 rounds for n elements."""
    return _by_network(b, x, axis, descending)


@rewrite_call("topk")
def topk_by_rounds(
    b: Builder, node: Node, x: Value, count: int, axis: int, largest: bool, is_sorted: bool
) -> Replacement:
    """Compute `topk` by selecting one element after another, or by sorting if that is shorter."""
    if not x.rank:
        return x, b.constant(0)
    axis %= x.rank
    if count <= sum(1 for _ in _network(x.type.max_shape[axis])):
        return _by_rounds(b, x, count, axis, largest)
    return [b.narrow(each, axis, 0, count) for each in _by_network(b, x, axis, largest)]
