"""Ranks, lengths and repeats past the NPU's limits, as operators on fewer and shorter axes."""

import math

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops, with_size
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_ethosu.rules import MOST_REPEATS, axes_allowed, can_transpose


def around(b: Builder, x: Value, axis: int) -> Value:
    """As [before, axis, after]."""
    shape = x.type.max_shape
    return b.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))


def _is_static(node: Node) -> bool:
    return all(value.type.is_static for value in (*node.inputs, *node.outputs))


@rewrite(ops.rescale, ops.table)
def leading_axes_as_one(b: Builder, node: Node) -> Replacement:
    """With too many axes, the leading ones are merged."""
    x, *parameters = node.inputs
    if x.rank <= axes_allowed(node):
        return None
    return b.reshape(b.like(node, b.flatten(x, 0, x.rank - 2), *parameters), x.shape)


@rewrite(Trait.ELEMENTWISE)
def elementwise_on_few_axes(b: Builder, node: Node) -> Replacement:
    """With too many axes, operands are broadcast along the leading ones, which are merged."""
    shape, merged = node.output.shape, node.output.rank - axes_allowed(node) + 1
    if merged <= 1 or node.inputs[0].dtype.is_floating_point or not _is_static(node):
        return None

    def flattened(x: Value) -> Value:
        is_shared = set(x.shape[:merged]) == {1}
        whole = x if is_shared else b.broadcast(x, (*shape[:merged], *x.shape[merged:]))
        return b.flatten(whole, 0, merged)

    return b.reshape(b.like(node, *map(flattened, node.inputs)), shape)


@rewrite(ops.slice, ops.pad, ops.concat)
def move_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """With too many axes, each is done in turn, with those before and after it merged."""
    x, attrs, shape = node.inputs[0], node.attrs, node.output.shape
    if x.rank <= axes_allowed(node) or not _is_static(node):
        return None
    if node.op is ops.concat:
        parts = (around(b, part, attrs.axis) for part in node.inputs)
        return b.reshape(b.concat(*parts, axis=1), shape)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            rows = around(b, x, axis)
            if node.op is ops.slice:
                rows = b.narrow(rows, 1, attrs.starts[axis], size, attrs.steps[axis])
            else:
                rows = b.pad(rows, [(0, 0), attrs.padding[axis], (0, 0)], attrs.value)
            x = b.reshape(rows, with_size(x.shape, axis, size))
    return x


@rewrite(ops.broadcast)
def broadcast_in_steps(b: Builder, node: Node) -> Replacement:
    """Each axis is done in turn, and copies of copies make many repeats."""
    (x,) = node.inputs
    if not _is_static(node):
        return None
    for axis, size in enumerate(node.output.type.max_shape):
        rows = around(b, x, axis)
        before, count, after = rows.type.max_shape
        while count < size:
            repeats = min(MOST_REPEATS, math.ceil(size / count))
            run = count * after
            copies = b.broadcast(b.reshape(rows, (before, 1, run)), (before, repeats, run))
            count *= repeats
            rows = b.reshape(copies, (before, count, after))
        x = b.reshape(b.narrow(rows, 1, 0, size), with_size(x.shape, axis, size))
    return x


@rewrite(ops.transpose)
def transpose_in_steps(b: Builder, node: Node) -> Replacement:
    """One axis after another moves to the front, in parts where that is too large."""
    (x,), order = node.inputs, list(node.attrs.order)
    if not _is_static(node):
        return None
    # The longest rising run at the end of the order is left behind in that order.
    moved = max((end for end in range(1, x.rank) if order[end - 1] > order[end]), default=0)
    current = list(range(x.rank))
    for axis in reversed(order[:moved]):
        place = current.index(axis)
        current.insert(0, current.pop(place))
        shape = (x.shape[place], *with_size(x.shape, place))
        x = b.reshape(_swap_first_axes(b, around(b, x, place)), shape)
    return x


def _swap_first_axes(b: Builder, x: Value) -> Value:
    if 1 in x.shape[:2]:
        return b.reshape(x, (x.shape[1], x.shape[0], x.shape[2]))
    if can_transpose(x):
        return b.swap_axes(x, 0, 1)
    length, axis = max((size, axis) for axis, size in enumerate(x.type.max_shape))
    half = length // 2
    pieces = b.narrow(x, axis, 0, half), b.narrow(x, axis, half, length - half)
    return b.concat(*(_swap_first_axes(b, each) for each in pieces), axis=(1, 0, 2)[axis])


@rewrite(ops.sum, ops.amax, ops.amin, ops.argmax, ops.argmin)
def reduce_single_elements(b: Builder, node: Node) -> Replacement:
    """Over axes of size 1 there is nothing to do."""
    (x,), result = node.inputs, node.output
    if x.shape != result.shape:
        return None
    return b.full(x.shape, 0, torch.int64) if node.op in (ops.argmax, ops.argmin) else x


@rewrite(ops.sum)
def sum_along_last_axis(b: Builder, node: Node) -> Replacement:
    """Integers are transposed, so that the axis comes last."""
    (x,), (axis, *others) = node.inputs, node.attrs.axes
    if others or x.dtype not in (torch.int32, torch.int64) or not _is_static(node):
        return None
    return b.reshape(b.sum(b.swap_axes(around(b, x, axis), 1, 2), axes=[2]), node.output.shape)
