"""Views: operators whose result shares its argument's memory."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aliasing import IDENTITY, View, reshaped
from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless, views
from lowerdeck.frontend.symbolic.data_sizes import size_from
from lowerdeck.ir import Builder, Dim, Expr, Shape, Value, dims
from lowerdeck.ir.ops.movement import with_size


@views("alias", "detach", "lift_fresh", "resolve_conj", "resolve_neg")
def alias(b: CallBuilder, x: Value) -> View:
    return IDENTITY


@views(
    "contiguous",
    "dropout",
    "feature_dropout",
    "alpha_dropout",
    "feature_alpha_dropout",
    may_copy=True,
)
def same_elements(b: CallBuilder, x: Value, *args: Any, **kwargs: Any) -> View:
    return IDENTITY


@views("to", "type_as", may_copy=True)
def to(b: CallBuilder, x: Value, *args: Any, **kwargs: Any) -> View:
    dtype = b.result.dtype
    return IDENTITY if dtype == x.dtype else View(lambda b, parent: b.cast(parent, dtype))


@views("reshape", "reshape_as", "flatten", "ravel", may_copy=True)
@views(
    "view.default", "view_as", "_unsafe_view", "_reshape_alias", "unflatten", "squeeze", "unsqueeze"
)
def reshape(b: CallBuilder, x: Value, *args: Any) -> View:
    return reshaped(b.result.shape)


@views("permute")
def permute(b: CallBuilder, x: Value, axes: Sequence[int]) -> View:
    order = [axis_of(x, axis) for axis in axes]
    inverse = [order.index(axis) for axis in range(x.rank)]
    return View(
        lambda b, parent: b.transpose(parent, order), lambda b, _, new: b.transpose(new, inverse)
    )


@views("transpose")
def transpose(b: CallBuilder, x: Value, first: int, second: int) -> View:
    swapped = {axis_of(x, first): second, axis_of(x, second): first}
    return permute(b, x, [swapped.get(axis, axis) for axis in range(x.rank)])


@views("t", "numpy_T")
def reverse_axes(b: CallBuilder, x: Value) -> View:
    return permute(b, x, range(x.rank)[::-1])


@views("expand", "expand_as", "broadcast_to")
def expand(b: CallBuilder, x: Value, *args: Any, **kwargs: Any) -> View:
    shape = b.result.shape
    return View(lambda b, parent: b.broadcast(parent, shape))


def _range(
    axis: int, start: Dim | Value, size: Dim, step: int = 1, shape: Shape | None = None
) -> View:
    """Return a view of evenly spaced slices along an axis, reshaped to `shape` if that is given."""

    def indices(b: Builder) -> Value:
        return b.add(b.mul(b.iota(size=size), step), start)

    def read(b: Builder, parent: Value) -> Value:
        if isinstance(start, Value):
            part = b.take(parent, indices(b), axis=axis)
        else:
            part = b.narrow(parent, axis, start, size, step)
        return part if shape is None else b.reshape(part, shape)

    def write(b: Builder, parent: Value, new: Value) -> Value:
        new = b.reshape(new, with_size(parent.shape, axis, size))
        if size == 0 or (size == parent.shape[axis] and start == 0):
            return parent if size == 0 else new
        return b.put(parent, indices(b), new, axis=axis)

    return View(read, write)


def _position(b: Builder, index: Dim | Value, length: Dim) -> Dim | Value:
    """Return an index that counts from the front, given one that may be negative."""
    if isinstance(index, Expr) and dims.lower(index) < 0 < dims.upper(index):
        index = b.tensor(index, torch.int64)
    if isinstance(index, Value):
        return wrap_negative(b, index, length)
    return index + length if dims.lower(index) < 0 else index


def wrap_negative(b: Builder, indices: Value, length: Dim) -> Value:
    """Make negative indices count from the end. Indices out of range stay out of range."""
    return b.add(indices, b.mul(b.cast(b.less(indices, 0), indices.dtype), length))


def _slice(
    b: Builder, x: Value, axis: int, start: Dim | Value | None, size: Dim, step: int
) -> View:
    axis = axis_of(x, axis)
    first = _position(b, start or 0, x.shape[axis])
    if isinstance(first, Value):
        return _range(axis, b.maximum(first, 0), size, step)
    return _range(axis, dims.minimum(dims.maximum(first, 0), x.shape[axis]), size, step)


@views("slice.Tensor")
def slice_(
    b: CallBuilder, x: Value, axis: int, start: Dim | Value | None, end: Any, step: int
) -> View:
    decline_unless(isinstance(step, int))
    size = b.result.shape[axis]
    if dims.depends_on_data(size):
        return _slice_sized_by_data(b, x, axis_of(x, axis), start, end, step)
    return _slice(b, x, axis, start, size, step)


def _slice_sized_by_data(
    b: Builder, x: Value, axis: int, start: Dim | Value | None, end: Dim | Value | None, step: int
) -> View:
    """Return a slice whose size export may have left open, as it does for `x[:n.item()]`."""
    length = x.shape[axis]

    def clamped(index: Dim | Value) -> Dim:
        if isinstance(index, int) and index >= dims.upper(length):
            return length
        position = _position(b, index, length)
        if isinstance(position, Value):
            return size_from(b, b.minimum(b.maximum(position, 0), length), length)
        return dims.minimum(dims.maximum(position, 0), length)

    first, last = clamped(start or 0), length if end is None else clamped(end)
    span = last if first == 0 else dims.maximum(last - first, 0)
    return _range(axis, first, (span + step - 1) // step, step)


@views("narrow.default")
def narrow(b: CallBuilder, x: Value, axis: int, start: Dim | Value, length: Any) -> View:
    return _range(axis_of(x, axis), _position(b, start, x.shape[axis]), b.result.shape[axis])


@views("select.int")
def select(b: CallBuilder, x: Value, axis: int, index: Dim | Value) -> View:
    axis = axis_of(x, axis)
    return _range(axis, _position(b, index, x.shape[axis]), 1, shape=with_size(x.shape, axis))


@views("unbind.int")
def unbind(b: CallBuilder, x: Value, axis: int) -> list[View]:
    return [select(b, x, axis, index) for index in range(len(b.results))]


@views(
    "split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"
)
def split(b: CallBuilder, x: Value, sections: Any, axis: int) -> list[View]:
    parts = []
    start: Dim = 0
    for result in b.results:
        parts.append(_range(axis_of(x, axis), start, result.shape[axis]))
        start += result.shape[axis]
    return parts


@views("diagonal.default")
def diagonal(b: CallBuilder, x: Value, offset: int, first: int, second: int) -> View:
    rows, columns = axis_of(x, first), axis_of(x, second)
    order = [*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns]
    width, count = x.shape[columns], b.result.shape[-1]

    def read(b: Builder, parent: Value) -> Value:
        indices = b.add(
            b.mul(b.iota(size=count), width + 1), offset if offset >= 0 else width * -offset
        )
        return b.take(b.flatten(b.transpose(parent, order), x.rank - 2), indices, axis=x.rank - 2)

    return View(read)


def _written(b: CallBuilder, view: View, x: Value, new: Value) -> Value:
    assert view.write
    return view.write(b, x, b.promote(new))


@converts("slice_scatter")
def slice_scatter(
    b: CallBuilder, x: Value, new: Value, axis: int, start: Dim | None, end: Any, step: int
) -> Value:
    return _written(b, _slice(b, x, axis, start, new.shape[axis], step), x, new)


@converts("select_scatter")
def select_scatter(b: CallBuilder, x: Value, new: Value, axis: int, index: Dim) -> Value:
    return _written(b, select(b, x, axis, index), x, new)
