"""Operators that read or write at indices given by tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.converters.elementwise import scaled
from lowerdeck.frontend.aten.converters.movement import broadcast_assigned
from lowerdeck.frontend.aten.converters.selection import true_positions
from lowerdeck.frontend.aten.converters.views import wrap_negative
from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless
from lowerdeck.frontend.symbolic.assertions import require
from lowerdeck.frontend.symbolic.data_sizes import require_equal_sizes
from lowerdeck.ir import Dim, Value
from lowerdeck.ir.builder import Operand
from lowerdeck.ir.ops.movement import with_size

Indices = Sequence[Value | None]

_aten = torch.ops.aten
_MEAN_MODE, _MAX_MODE = 1, 2
_WRONG_COUNT = "The number of elements that a mask selects differs from the number assigned"


@converts("embedding")
def embedding(b: CallBuilder, table: Value, indices: Value, *training_options: Any) -> Value:
    return b.take(table, indices, axis=0)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: CallBuilder,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_gradients: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding_index: int,
) -> Sequence[Value]:
    count, positions = b.result.shape[0], b.iota(size=indices.shape[0])
    offsets = b.unsqueeze(b.cast(offsets, torch.int64), 1)
    starts, end = b.narrow(offsets, 0, 0, count), b.full([1, 1], indices.shape[0], torch.int64)
    stops = b.concat(b.narrow(offsets, 0, 1, count - 1), end, axis=0)
    if count != 0:
        problem = "The offsets of `embedding_bag` must start at 0, and stay within its indices"
        require(b, b.equal(b.narrow(offsets, 0, 0, 1), 0), problem)
        require(b, b.less_equal(offsets, end), problem)
    is_member = b.logical_and(b.less_equal(starts, positions), b.less(positions, stops))
    if padding_index >= 0:
        is_member = b.logical_and(is_member, b.not_equal(indices, padding_index))
    rows, sizes = b.take(table, indices, axis=0), b.sum(b.promote(is_member), axes=[1])
    if mode == _MAX_MODE:
        peaks = b.amax(b.where(b.unsqueeze(is_member, 2), rows, -torch.inf), axes=[1])
        bags = b.where(b.less(0, sizes), b.squeeze(peaks, 1), 0)
    else:
        if has_last_offset and padding_index < 0 and table.dtype != torch.float64:
            # Only in this case does PyTorch respect a last offset that is before the end.
            is_member = b.logical_and(is_member, b.less(positions, b.narrow(offsets, 0, count, 1)))
        factors = b.where(is_member, weights, 0) if weights else b.promote(is_member)
        if table.producer or table in b.graph.inputs:
            # In a matrix product, 0 times an infinite row would put NaN into every other bag.
            terms = b.where(b.unsqueeze(is_member, 2), b.mul(b.unsqueeze(factors, 2), rows), 0)
            bags = b.squeeze(b.sum(terms, axes=[1]), 1)
        else:
            bags = b.matmul(factors, rows)
        bags = b.div(bags, b.clamp(sizes, low=1.0)) if mode == _MEAN_MODE else bags
    saved_for_training = [b.full(type.shape, 0, type.dtype) for type in b.results[1:]]
    return bags, *saved_for_training


@converts("index_select")
def index_select(b: CallBuilder, x: Value, axis: int, indices: Value) -> Value:
    taken = b.take(b.with_rank(x, max(x.rank, 1)), b.flatten(indices), axis=axis_of(x, axis))
    return b.reshape(taken, b.result.shape)


@converts("index_copy")
def index_copy(b: CallBuilder, x: Value, axis: int, indices: Value, values: Value) -> Value:
    decline_unless(x.rank and values.rank)
    return b.put(x, b.flatten(indices), values, axis=axis_of(x, axis))


def _adjacent_order(x: Value, indices: Indices) -> list[int]:
    """Return the axis order of PyTorch's result: indexed axes come first unless adjacent."""
    decline_unless(all(index.dtype in (torch.int32, torch.int64) for index in indices if index))
    indexed = [axis for axis, index in enumerate(indices) if index]
    is_adjacent = indexed[-1] - indexed[0] < len(indexed)
    return sorted(range(x.rank), key=lambda axis: not is_adjacent and axis not in indexed)


def _merge_indexed_axes(b: CallBuilder, x: Value, indices: Indices) -> tuple[Value, int, Value]:
    """Merge the indexed axes of `x` into one. Return the tensor, that axis and its indices."""
    order = _adjacent_order(x, indices)
    x = b.transpose(x, order)
    indexed = {order.index(axis): index for axis, index in enumerate(indices) if index}
    first = min(indexed)
    merged = b.constant(0)
    for axis, index in indexed.items():
        position = wrap_negative(b, b.cast(index, torch.int64), x.shape[axis])
        if axis > first:
            # This lookup fails on an index out of range, which would otherwise reach the next row.
            position = b.take(b.iota(size=x.shape[axis]), position, axis=0)
        merged = b.add(b.mul(merged, x.shape[axis]), position) if axis > first else position
    return b.flatten(x, first, first + len(indexed)), first, merged


def _without_masks(b: CallBuilder, x: Value, indices: Indices) -> tuple[Value, Indices]:
    """Replace each mask by the positions of its true elements, and merge the axes it covers."""
    replaced: list[Value | None] = []
    count = None
    for index in indices:
        if not index or index.dtype not in (torch.bool, torch.uint8):
            replaced.append(index)
            continue
        x = b.flatten(x, len(replaced), len(replaced) + index.rank)
        selected = true_positions(b, index)
        count = selected.shape[0] if count is None else count
        problem = "The masks of one index must select equally many elements"
        require_equal_sizes(b, selected.shape[0], count, problem)
        replaced.append(b.reshape(selected, [count]))
    return x, replaced


@converts("index.Tensor", "_unsafe_index")
def index(b: CallBuilder, x: Value, indices: Indices) -> Value:
    table, axis, positions = _merge_indexed_axes(b, *_without_masks(b, x, indices))
    return b.take(table, positions, axis=axis)


@converts("index_put", "_unsafe_index_put")
def index_put(b: CallBuilder, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    values = b.promote(values)
    *skipped, last = indices
    if last and last.dtype == torch.bool and not any(skipped) and not values.type.depends_on_data:
        return _put_under_mask(b, x, len(skipped), last, values, accumulate)
    shape = x.shape
    x, indices = _without_masks(b, x, indices)
    table, axis, positions = _merge_indexed_axes(b, x, indices)
    if positions.rank == 1 and (assigned := values.rank - (table.rank - axis)) >= 0:
        positions = _as_many_as(b, positions, values.shape[assigned])
    values = broadcast_assigned(b, values, with_size(table.shape, axis, *positions.shape))
    values, positions = b.flatten(values, axis, axis + positions.rank), b.flatten(positions)
    if accumulate:
        arguments = table, [*[None] * axis, positions], values, True
        (written,) = b.call(_aten.index_put.default, *arguments, types=[table.type])
    else:
        written = b.put(table, positions, values, axis=axis)
    order = _adjacent_order(x, indices)
    moved = b.reshape(written, (x.shape[axis] for axis in order))
    return b.reshape(b.transpose(moved, map(order.index, range(x.rank))), shape)


def _as_many_as(b: CallBuilder, positions: Value, count: Dim) -> Value:
    """Check that positions which data selects are as many as the values that are assigned."""
    if count == 1 or not positions.type.depends_on_data:
        return positions
    require_equal_sizes(b, positions.shape[0], count, _WRONG_COUNT)
    return b.reshape(positions, [count])


@converts("index_add.default")
def index_add(
    b: CallBuilder, x: Value, axis: int, indices: Value, values: Value, alpha: Operand
) -> Value:
    """Convert `index_add` as `index_put`, after a lookup that fails on a negative index."""
    decline_unless(x.rank and x.rank == values.rank and 0 not in values.shape)
    axis = axis_of(x, axis)
    positions = b.take(b.iota(size=x.shape[axis]), b.flatten(indices), axis=0)
    return index_put(b, x, [*[None] * axis, positions], scaled(b, values, alpha), accumulate=True)


@converts("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(b: CallBuilder, x: Value, axis: int, indices: Value, fill: Operand) -> Value:
    """Convert `index_fill` as `index_put`, since both count a negative index from the end."""
    decline_unless(x.rank)
    indexed = [*[None] * axis_of(x, axis), b.flatten(indices)]
    return index_put(b, x, indexed, b.promote(fill), accumulate=False)


def _put_under_mask(
    b: CallBuilder, x: Value, first: int, mask: Value, values: Value, accumulate: bool
) -> Value:
    """Convert `x[mask] = values`, where the mask covers the axes from `first` on.

    Either one value is repeated for all selected elements, or they take the values in order.
    """
    table = b.flatten(x, first, first + mask.rank)
    values = b.squeeze(values, *range(values.rank - table.rank))
    values, mask = b.with_rank(values, table.rank), b.flatten(mask)
    if values.shape[first] != 1:
        decline_unless(0 not in values.shape)
        counts = b.cumsum(b.cast(mask, torch.int64), axis=0)
        total = b.narrow(counts, 0, mask.shape[0] - 1, 1)
        require(b, b.equal(total, values.shape[first]), _WRONG_COUNT)
        ranks = b.sub(counts, 1)
        values = b.take(values, b.maximum(ranks, 0), axis=first)
    mask = b.reshape(mask, with_size((1,) * table.rank, first, mask.shape[0]))
    return b.reshape(b.where(mask, b.add(table, values) if accumulate else values, table), x.shape)


def _register_with_int64_indices(overload: torch._ops.OpOverload) -> None:
    """Keep a call, with int64 indices. PyTorch also takes int32, but runtimes' kernels do not."""

    @converts(f"{overload._schema.name}.{overload._overloadname}")
    def convert(
        b: CallBuilder, x: Value, axis: int, indices: Value, *args: Any, **kwargs: Any
    ) -> Value:
        as_int64 = b.cast(indices, torch.int64)
        return b.keep(overload, x, axis_of(x, axis), as_int64, *args, *kwargs.values())[0]


for _overload in (
    _aten.gather.default,
    _aten.scatter.src,
    _aten.scatter.value,
    _aten.scatter_add.default,
):
    _register_with_int64_indices(_overload)
