"""Operators whose result's size depends on a tensor's values: masks, unique values and counts."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.converters.sorting import sorted_along
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless
from lowerdeck.frontend.symbolic.assertions import require
from lowerdeck.frontend.symbolic.data_sizes import size_from
from lowerdeck.ir import Builder, Dim, Value, dims


def coordinates(b: Builder, mask: Value) -> Value:
    """Return the coordinates of a mask's true elements, as a [count, axes] matrix."""
    mask = b.cast(mask, torch.bool)
    total = b.sum(b.cast(mask, torch.int64), axes=range(mask.rank))
    return b.nonzero(mask, count=size_from(b, total, dims.product(mask.shape)))


def true_positions(b: Builder, mask: Value) -> Value:
    """Return the positions of a mask's true elements among all of its elements, as a vector."""
    return b.squeeze(coordinates(b, b.flatten(mask)), 1)


@converts("nonzero.default", "argwhere")
def nonzero(b: CallBuilder, x: Value) -> Value:
    return coordinates(b, x) if x.rank else b.narrow(coordinates(b, b.flatten(x)), 1, 0, 0)


@converts("nonzero_numpy", "where.default")
def nonzero_by_axis(b: CallBuilder, x: Value) -> list[Value]:
    found = coordinates(b, b.with_rank(x, max(x.rank, 1)))
    return [b.select(found, 1, axis) for axis in range(max(x.rank, 1))]


@converts("nonzero_static")
def nonzero_padded(b: CallBuilder, x: Value, size: Dim, fill_value: int) -> Value:
    decline_unless(x.rank)
    filler = b.full(b.result.shape, fill_value, torch.int64)
    return b.narrow(b.concat(coordinates(b, x), filler, axis=0), 0, 0, b.result.shape[0])


@converts("masked_select")
def masked_select(b: CallBuilder, x: Value, mask: Value) -> Value:
    shape = b.where(mask, x, x).shape
    return b.take(
        b.flatten(b.broadcast(x, shape)), true_positions(b, b.broadcast(mask, shape)), axis=0
    )


def _runs(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Find the runs of equal elements in a vector.

    Return each run's value, the number of each element's run, and each run's length.
    """
    order = b.iota(size=x.shape[0])
    previous = b.take(x, b.maximum(b.sub(order, 1), 0), axis=0)
    starts_run = b.logical_or(b.not_equal(x, previous), b.equal(order, 0))
    starts = true_positions(b, starts_run)
    bounds = b.concat(starts, b.full([1], x.shape[0], torch.int64), axis=0)
    lengths = b.sub(b.narrow(bounds, 0, 1, starts.shape[0]), starts)
    numbers = b.sub(b.cumsum(b.cast(starts_run, torch.int64), axis=0), 1)
    return b.take(x, starts, axis=0), numbers, lengths


def _as_requested(b: CallBuilder, results: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
    """Replace each result that was not asked for by a placeholder of the type that export gave."""
    return [
        result if is_wanted else b.full(type.shape, 0, type.dtype)
        for result, is_wanted, type in zip(results, wanted, b.results, strict=False)
    ]


@converts("_unique", "_unique2")
def unique(
    b: CallBuilder, x: Value, is_sorted: bool, wants_inverse: bool, wants_counts: bool = False
) -> list[Value]:
    ordered, order = sorted_along(b, b.flatten(x), 0)
    values, numbers, counts = _runs(b, ordered)
    inverse = b.reshape(b.put(numbers, order, numbers, axis=0), x.shape)
    return _as_requested(b, [values, inverse, counts], [True, wants_inverse, wants_counts])


@converts("unique_consecutive")
def unique_consecutive(
    b: CallBuilder, x: Value, wants_inverse: bool, wants_counts: bool, axis: int | None
) -> list[Value]:
    decline_unless(axis is None or x.rank == 1)
    values, numbers, counts = _runs(b, b.flatten(x))
    results = [values, b.reshape(numbers, x.shape), counts]
    return _as_requested(b, results, [True, wants_inverse, wants_counts])


@converts("bincount")
def bincount(b: CallBuilder, x: Value, weights: Value | None, least_bins: Any) -> Value:
    x = b.cast(x, torch.int64)
    require(b, b.less_equal(0, x), "`bincount` got a negative number")
    count = size_from(b, b.maximum(b.amax(b.add(x, 1), axes=[0]), least_bins))
    is_member = b.equal(b.unsqueeze(b.iota(size=count), 1), x)
    terms = b.where(is_member, b.promote(weights), 0) if weights else b.promote(is_member)
    return b.squeeze(b.sum(terms, axes=[1]), 1)
