"""Decompositions of gathers and scatters into `take`, comparisons and reductions."""

import functools
import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Value, dims, with_size
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.decompositions.products import product
from lowerdeck.passes.ranges import fits
from lowerdeck.passes.rewriting import Replacement

_MOST_PAIRS = 1 << 24
"""A scatter compares each index with each position along its axis, up to this many pairs."""
_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def along(b: Builder, vector: Value, x: Value, axis: int) -> Value:
    """Reshape a vector so that it broadcasts along one axis of `x`."""
    return b.reshape(vector, with_size((1,) * x.rank, axis, vector.shape[0]))


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Return 0, 1, 2 and so on along one axis of `x`, shaped to broadcast against `x`."""
    return along(b, b.iota(size=x.shape[axis]), x, axis)


def _flat_indices(b: Builder, x: Value, axis: int, indices: Value) -> tuple[Value, Value]:
    """Flatten `x` to a vector, and convert indices along an axis to indices into that vector.

    The indexed axis is moved to the front, so that an index out of range stays out of range.
    """
    others = x.type.with_shape(with_size(x.shape, axis, 1))
    kept = tuple(map(slice, with_size(indices.shape, axis, 1)))
    offsets = b.constant(torch.arange(others.max_elements).reshape(others.max_shape)[kept])
    indices = b.cast(indices, torch.int64)
    if others.max_elements > 1 and not fits(indices, torch.int32):
        # Without the clamp, the product of a huge index could wrap around into range.
        indices = b.clamp(indices, -1, x.type.max_shape[axis])
    flat_indices = b.add(b.mul(indices, others.max_elements), offsets)
    return b.flatten(b.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))), flat_indices


def gather(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    """Compute `torch.gather` as a `take` from the flattened input."""
    return b.take(*_flat_indices(b, x, axis, indices), axis=0)


def scatter_into_vector(
    b: Builder, x: Value, axis: int, indices: Value, values: Value, write: Callable[..., Value]
) -> Value:
    """Scatter `values`, which have the shape of `indices`, along one axis of a static tensor.

    `write(vector, positions, values)` does the writing, on flattened operands.
    """
    vector, flat_indices = _flat_indices(b, x, axis, indices)
    written = write(vector, b.flatten(flat_indices), b.flatten(values))
    moved = b.reshape(written, (x.shape[axis], *with_size(x.shape, axis)))
    return b.transpose(moved, (*range(1, axis + 1), 0, *range(axis + 1, x.rank)))


def _as_vector(b: Builder, x: Value) -> Value:
    return b.with_rank(x, max(x.rank, 1))


@rewrite_call("gather")
def gather_by_take(
    b: Builder, node: Node, x: Value, axis: int, indices: Value, sparse: bool
) -> Replacement:
    """Rewrite `gather` as a `take` from the flattened input."""
    x, indices = _as_vector(b, x), _as_vector(b, indices)
    return b.reshape(gather(b, x, axis % x.rank, indices), node.output.shape)


def _combine(b: Builder, reduction: str, hits: Value, values: Value) -> Value:
    """Reduce along axis 2 only those values for which `hits` is true."""
    if reduction == "prod":
        return product(b, b.where(hits, values, b.tensor(1, values.dtype)), axis=2)
    if reduction in ("sum", "mean"):
        return b.sum(b.where(hits, values, b.tensor(0, values.dtype)), axes=[2])
    extreme, opposite, far = (b.amax, b.amin, -1) if reduction == "amax" else (b.amin, b.amax, 1)
    is_float = values.dtype.is_floating_point
    neutral = b.tensor(far * math.inf, values.dtype) if is_float else opposite(values, axes=[2])
    return extreme(b.where(hits, values, neutral), axes=[2])


def _scatter(
    b: Builder,
    x: Value,
    axis: int,
    indices: Value,
    values: Value,
    reduction: str | None,
    include_self: bool = True,
) -> Value | None:
    """Scatter by comparing each index with each position, or return None if that is not possible.

    `indices` and `values` have the same shape, which equals that of `x` except along the axis.
    """
    before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    length, count = x.type.max_shape[axis], indices.shape[axis]
    if x.type.max_elements * dims.upper(count) > _MOST_PAIRS or x.dtype.is_complex:
        return None
    old = b.reshape(x, (before, length, 1, after))
    indices, values = (b.reshape(each, (before, 1, count, after)) for each in (indices, values))
    hits = b.equal(indices, positions(b, old, 1))
    is_hit = b.amax(hits, axes=[2])
    if reduction is None:
        # As in PyTorch, the last of several writers wins.
        last = b.amax(b.where(hits, positions(b, hits, 2), 0), axes=[2])
        new = b.unsqueeze(gather(b, b.squeeze(values, 1), 1, b.squeeze(last, 2)), 2)
    elif x.dtype == torch.bool:
        return None
    else:
        new = _combine(b, reduction, hits, values)
        join = {"prod": b.mul, "amax": b.maximum, "amin": b.minimum}.get(reduction, b.add)
        new = join(new, old) if include_self else new
    if reduction == "mean":
        terms = b.clamp(b.add(b.sum(b.cast(hits, x.dtype), axes=[2]), int(include_self)), low=1)
        new = b.div(new, terms) if x.dtype.is_floating_point else b.floor_div(new, terms)
    return b.reshape(b.where(is_hit, new, old), x.shape)


def _checked(b: Builder, indices: Value, length: dims.Dim) -> Value:
    """Return the indices unchanged, through a lookup that fails if one is out of range."""
    return b.take(b.iota(size=length), indices, axis=0)


@rewrite_call("scatter", "scatter_add", "scatter_reduce")
def scatter_by_comparisons(
    b: Builder,
    node: Node,
    x: Value,
    axis: int,
    indices: Value,
    source: Value | float,
    reduction: str | None = None,
    include_self: bool = True,
) -> Replacement:
    """Compute a `scatter` by comparing each index with each position along its axis, up to 2^24
    pairs in all.

    A larger scatter without a reduction becomes a `put` into the flattened input.
    """
    if 0 in indices.shape:
        return x
    reduction = "sum" if node.attrs.overload.name() == "aten::scatter_add" else reduction
    x, indices = _as_vector(b, x), _as_vector(b, indices)
    axis %= x.rank
    if isinstance(source, Value):
        steps = [1] * x.rank
        values = b.slice(
            _as_vector(b, source), starts=[0] * x.rank, sizes=indices.shape, steps=steps
        )
    else:
        values = b.full(indices.shape, source, x.dtype)
    margins = [
        (0, 0 if each == axis else whole - part)
        for each, (whole, part) in enumerate(
            zip(x.type.max_shape, indices.type.max_shape, strict=True)
        )
    ]
    padded = b.pad(_checked(b, indices, x.shape[axis]), margins, -1), b.pad(values, margins)
    result = _scatter(
        b, x, axis, *padded, reduction and _REDUCTIONS.get(reduction, reduction), include_self
    )
    if result is None and reduction is None:
        result = scatter_into_vector(b, x, axis, indices, values, functools.partial(b.put, axis=0))
    return result and b.reshape(result, node.output.shape)


@rewrite_call("index_put")
def accumulate_by_comparisons(
    b: Builder, node: Node, x: Value, per_axis: list[Value | None], values: Value, accumulate: bool
) -> Replacement:
    """Compute `index_add`, or an accumulating `index_put`, by comparing each index with each
    position along its axis, up to 2^24 pairs in all.
    """
    *skipped, last = per_axis
    if not accumulate or any(skipped) or not last or last.dtype != torch.int64:
        return None
    axis = len(skipped)
    indices = b.broadcast(along(b, _checked(b, last, x.shape[axis]), x, axis), values.shape)
    return _scatter(b, x, axis, indices, values, "sum")


@rewrite_call("masked_scatter")
def masked_scatter_by_count(
    b: Builder, node: Node, x: Value, mask: Value, source: Value
) -> Replacement:
    """Compute `masked_scatter` by indexing its source with a running count of the mask."""
    if 0 in source.shape:
        return b.broadcast(x, node.output.shape)
    counts = b.cumsum(b.cast(b.flatten(b.broadcast(mask, node.output.shape)), torch.int64), axis=0)
    taken = b.take(b.flatten(source), b.maximum(b.sub(counts, 1), 0), axis=0)
    return b.where(mask, b.reshape(taken, node.output.shape), x)
