"""Operators that move, select or create elements."""

import builtins
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Dim, Shape
from lowerdeck.ir.op import Trait, operator, require
from lowerdeck.ir.types import TensorType

Padding = Sequence[tuple[int, int]]


def with_size(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """Return `shape` with one axis replaced by any number of sizes. With none, it is removed."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _reshape_type(x: TensorType, *, shape: Shape) -> TensorType:
    fits = dims.may_equal(dims.product(x.shape), dims.product(shape))
    require(fits, f"the elements do not fill the shape {shape}")
    return x.with_shape(shape)


@operator(_reshape_type, Trait.MOVEMENT)
def reshape(x: torch.Tensor, *, shape: Sequence[int]) -> torch.Tensor:
    """Give the elements another shape, keeping their order."""
    return x.reshape(shape)


def _transpose_type(x: TensorType, *, order: Sequence[int]) -> TensorType:
    require(sorted(order) == list(range(x.rank)), f"{order} is not a permutation of the axes")
    return x.with_shape(x.shape[axis] for axis in order)


@operator(_transpose_type, Trait.MOVEMENT)
def transpose(x: torch.Tensor, *, order: Sequence[int]) -> torch.Tensor:
    """Reorder the axes."""
    return x.permute(tuple(order))


def _broadcast_type(x: TensorType, *, shape: Shape) -> TensorType:
    require(len(shape) == x.rank, "a broadcast must keep the rank")
    fits = all(
        old == 1 or dims.may_equal(old, new) for old, new in zip(x.shape, shape, strict=True)
    )
    require(fits, f"it does not broadcast to {shape}")
    return x.with_shape(shape)


@operator(_broadcast_type, Trait.MOVEMENT)
def broadcast(x: torch.Tensor, *, shape: Sequence[int]) -> torch.Tensor:
    """Repeat axes of size 1."""
    return x.expand(shape)


def _slice_type(x: TensorType, *, starts: Shape, sizes: Shape, steps: Sequence[int]) -> TensorType:
    require(len(starts) == len(sizes) == len(steps) == x.rank, "a slice must list every axis")
    for whole, start, size, step in zip(x.shape, starts, sizes, steps, strict=True):
        fits = size == 0 or dims.lower(start + (size - 1) * step - whole) < 0
        require(fits and step > 0, "the slice is out of bounds")
    return x.with_shape(sizes)


@operator(_slice_type, Trait.MOVEMENT)
def slice(
    x: torch.Tensor, *, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
) -> torch.Tensor:
    """Select evenly spaced elements along each axis."""
    ranges = zip(starts, sizes, steps, strict=True)
    return x[
        tuple(builtins.slice(start, start + size * step, step) for start, size, step in ranges)
    ]


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    for part in parts:
        require((part.dtype, part.rank) == (first.dtype, first.rank), "the parts differ in type")
        others = with_size(part.shape, axis), with_size(first.shape, axis)
        require(all(map(dims.may_equal, *others)), "the parts differ in shape")
    return first.with_shape(with_size(first.shape, axis, sum(part.shape[axis] for part in parts)))


@operator(_concat_type, Trait.MOVEMENT)
def concat(*parts: torch.Tensor, axis: int) -> torch.Tensor:
    """Join tensors along one axis."""
    return torch.cat(parts, axis)


def _pad_type(x: TensorType, *, padding: Padding, value: float) -> TensorType:
    require(all(dims.upper(side) >= 0 for pair in padding for side in pair), "padding is negative")
    return x.with_shape(size + sum(pair) for size, pair in zip(x.shape, padding, strict=True))


@operator(_pad_type, Trait.MOVEMENT)
def pad(x: torch.Tensor, *, padding: Padding, value: float) -> torch.Tensor:
    """Pad with a constant, by a (before, after) pair for each axis."""
    return F.pad(x, [side for pair in reversed(padding) for side in pair], value=value)


def _take_type(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    require(indices.dtype in (torch.int32, torch.int64), "the indices are not integers")
    return x.with_shape(with_size(x.shape, axis, *indices.shape))


@operator(_take_type, Trait.MOVEMENT)
def take(x: torch.Tensor, indices: torch.Tensor, *, axis: int) -> torch.Tensor:
    """Look up slices along one axis: embeddings and indexing."""
    taken = x.index_select(axis, indices.reshape(-1))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _put_type(x: TensorType, indices: TensorType, values: TensorType, *, axis: int) -> TensorType:
    require(indices.rank == 1, "the indices are not a vector")
    expected = _take_type(x, indices, axis=axis)
    is_alike = (values.dtype, values.rank) == (expected.dtype, expected.rank)
    require(
        is_alike and all(map(dims.may_equal, values.shape, expected.shape)),
        "the values do not match the indexed slices",
    )
    return x


@operator(_put_type, Trait.MOVEMENT)
def put(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, *, axis: int) -> torch.Tensor:
    """Replace slices along one axis: cache writes and slice assignment."""
    return x.index_copy(axis, indices.long(), values)


@operator(lambda size: TensorType(torch.int64, (size,)), Trait.MOVEMENT)
def iota(*, size: int) -> torch.Tensor:
    """The integers from 0 up to, but without, a size."""
    return torch.arange(size)


@operator(lambda size: TensorType(torch.int64, ()), Trait.MOVEMENT)
def size_value(*, size: int) -> torch.Tensor:
    """A dynamic size, as a tensor of rank 0."""
    return torch.tensor(size)
