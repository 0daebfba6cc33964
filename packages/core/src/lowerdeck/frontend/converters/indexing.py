"""Reads and writes at indices that are tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.converters.shapes import fit
from lowerdeck.frontend.converters.views import wrap_negative
from lowerdeck.frontend.registry import CallBuilder, axis_of, converts, decline_unless
from lowerdeck.ir import Value
from lowerdeck.ir.ops.movement import with_size

Indices = Sequence[Value | None]


@converts("embedding")
def embedding(b: CallBuilder, table: Value, indices: Value, *training_options: Any) -> Value:
    return b.take(table, indices, axis=0)


@converts("index_select")
def index_select(b: CallBuilder, x: Value, axis: int, indices: Value) -> Value:
    decline_unless(x.rank)
    return b.take(x, b.flatten(indices), axis=axis_of(x, axis))


@converts("index_copy")
def index_copy(b: CallBuilder, x: Value, axis: int, indices: Value, values: Value) -> Value:
    decline_unless(x.rank and values.rank)
    return b.put(x, b.flatten(indices), values, axis=axis_of(x, axis))


def _merge_indexed_axes(b: CallBuilder, x: Value, indices: Indices) -> tuple[Value, int, Value]:
    """`x` with its adjacent indexed axes merged into one, that axis, and the indices into it."""
    indexed = {axis: index for axis, index in enumerate(indices) if index}
    first = min(indexed)
    decline_unless(list(indexed) == list(range(first, first + len(indexed))))
    decline_unless(all(index.dtype in (torch.int32, torch.int64) for index in indexed.values()))
    merged = b.constant(0)
    for axis, index in indexed.items():
        position = wrap_negative(b, b.cast(index, torch.int64), x.shape[axis])
        if axis > first:
            # The lookup fails on an index out of range, which would else land in the next row.
            position = b.take(b.iota(size=x.shape[axis]), position, axis=0)
        merged = b.add(b.mul(merged, x.shape[axis]), position) if axis > first else position
    return b.flatten(x, first, first + len(indexed)), first, merged


@converts("index.Tensor", "_unsafe_index")
def index(b: CallBuilder, x: Value, indices: Indices) -> Value:
    table, axis, positions = _merge_indexed_axes(b, x, indices)
    return b.take(table, positions, axis=axis)


@converts("index_put", "_unsafe_index_put")
def index_put(b: CallBuilder, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    decline_unless(not accumulate)
    values = b.promote(values)
    *skipped, last = indices
    if last and last.dtype == torch.bool and not any(skipped) and values.type.max_elements == 1:
        trailing = x.rank - len(skipped) - last.rank
        return b.where(b.reshape(last, last.shape + (1,) * trailing), b.reshape(values, ()), x)
    table, axis, positions = _merge_indexed_axes(b, x, indices)
    values = fit(b, values, with_size(table.shape, axis, *positions.shape))
    written = b.put(
        table, b.flatten(positions), b.flatten(values, axis, axis + positions.rank), axis=axis
    )
    return b.reshape(written, x.shape)


def _register_with_wide_indices(overload: torch._ops.OpOverload) -> None:
    """PyTorch takes int32 indices here too, but runtimes' kernels do not."""

    @converts(f"{overload._schema.name}.{overload._overloadname}")
    def widened(
        b: CallBuilder, x: Value, axis: int, indices: Value, *args: Any, **kwargs: Any
    ) -> Value:
        wide = b.cast(indices, torch.int64)
        return b.keep(overload, x, axis_of(x, axis), wide, *args, *kwargs.values())[0]


_aten = torch.ops.aten
for _overload in (
    _aten.gather.default,
    _aten.scatter.src,
    _aten.scatter.value,
    _aten.scatter_add.default,
):
    _register_with_wide_indices(_overload)
