"""Decompositions of indexing into slices and concatenations, and of high ranks into lower ones."""

import itertools
import math

from lowerdeck.ir import Builder, Node, Trait, Value, dims, ops
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.passes.constants import integers
from lowerdeck.passes.permutations import inverse
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.simplifications.movement import as_range

_MOST_RUNS = 64
_MOST_REVERSED = 1 << 14


def _consecutive_runs(numbers: list[int]) -> list[list[int]]:
    """Split a list into its longest runs that count up by one."""
    groups = itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
    return [[number for _, number in run] for _, run in groups]


@rewrite(ops.slice)
def strided_slice_by_reshape(b: Builder, node: Node) -> Replacement:
    """Rewrite a slice with a step above 1 as a reshape into rows of that length, and one column."""
    (x,), attrs = node.inputs, node.attrs
    if all(step == 1 for step in attrs.steps):
        return None
    for axis, (start, size, step) in enumerate(
        zip(attrs.starts, attrs.sizes, attrs.steps, strict=True)
    ):
        if step == 1 or size == 1:
            x = b.narrow(x, axis, start, size)
            continue
        # The rows may begin before the slice does, which often saves padding the last one.
        lead = dims.minimum(dims.maximum(start + size * step - x.shape[axis], 0), start)
        available = dims.minimum(size * step, x.shape[axis] - start + lead)
        if not isinstance(missing := size * step - available, int):
            return None
        rows = b.pad_axis(b.narrow(x, axis, start - lead, available), axis, 0, missing)
        x = b.select(b.reshape(rows, with_size(x.shape, axis, size, step)), axis + 1, lead)
    return x


@rewrite(ops.take)
def take_by_slices(b: Builder, node: Node) -> Replacement:
    """Rewrite a `take` whose constant indices form at most 64 runs as concatenated slices."""
    (x, indices), axis = node.inputs, node.attrs.axis
    listed = integers(indices)
    if not listed or min(listed) < 0 or max(listed) >= dims.lower(x.shape[axis]):
        return None
    runs = _consecutive_runs(listed)
    if len(runs) > _MOST_RUNS:
        return None
    parts = [b.narrow(x, axis, run[0], len(run)) for run in runs]
    return b.reshape(b.concat(*parts, axis=axis), node.output.shape)


@rewrite(ops.take)
def reverse_in_two_steps(b: Builder, node: Node) -> Replacement:
    """Reverse a long axis of a small tensor by reshaping it to a matrix, and reversing the rows and
    the columns.

    This serves the margins of a signal with reflection padding. For a large tensor, a lookup is
    faster.
    """
    (x, indices), axis = node.inputs, node.attrs.axis
    length = x.shape[axis]
    if not isinstance(length, int) or length <= _MOST_RUNS or indices.shape != (length,):
        return None
    if x.type.max_elements > _MOST_REVERSED or integers(indices) != list(reversed(range(length))):
        return None
    width = math.isqrt(length)
    height = -(-length // width)
    padded = b.pad_axis(x, axis, height * width - length, 0)
    folded = b.reshape(padded, with_size(x.shape, axis, height, width))
    for each, size in ((axis, height), (axis + 1, width)):
        folded = b.take(folded, b.sub(size - 1, b.iota(size=size)), axis=each)
    return b.narrow(b.flatten(folded, axis, axis + 2), axis, 0, length)


@rewrite(ops.put)
def put_by_concat(b: Builder, node: Node) -> Replacement:
    """Rewrite a `put` into a constant range as a concatenation, unless it writes less than half of
    a state, which is updated in place.
    """
    (x, indices, values), axis = node.inputs, node.attrs.axis
    span = as_range(indices)
    if (
        not span
        or span.step != 1
        or (x in b.graph.states and 2 * len(span) < dims.lower(x.shape[axis]))
    ):
        return None
    before, after = (
        b.narrow(x, axis, 0, span.start),
        b.narrow(x, axis, span.stop, x.shape[axis] - span.stop),
    )
    return b.concat(before, values, after, axis=axis)


@rewrite(ops.transpose)
def transpose_fewer_axes(b: Builder, node: Node) -> Replacement:
    """Lower a transpose's rank by dropping axes of size 1 and merging axes that move together."""
    (x,) = node.inputs
    filled = [axis for axis, size in enumerate(x.shape) if size != 1]
    order = [filled.index(axis) for axis in node.attrs.order if axis in filled]
    runs = _consecutive_runs(order)
    if len(runs) == x.rank:
        return None
    stored = sorted(range(len(runs)), key=runs.__getitem__)
    merged = b.reshape(
        x, (dims.product(x.shape[filled[axis]] for axis in runs[run]) for run in stored)
    )
    return b.reshape(b.transpose(merged, inverse(stored)), node.output.shape)


@rewrite(Trait.ELEMENTWISE)
def elementwise_fewer_axes(b: Builder, node: Node) -> Replacement:
    """Lower an elementwise operator's rank by merging adjacent axes that broadcast alike."""
    shape = node.output.shape
    filled = [axis for axis, size in enumerate(shape) if size != 1]
    runs = [
        list(run)
        for _, run in itertools.groupby(
            filled, lambda axis: [x.shape[axis] == 1 for x in node.inputs]
        )
    ]
    if len(runs) == len(shape):
        return None

    def merged(x: Value) -> Value:
        return b.reshape(x, (dims.product(x.shape[axis] for axis in run) for run in runs))

    return b.reshape(b.like(node, *map(merged, node.inputs)), shape)
