"""Rewrites of operators with too many axes, too long axes or too many repeats for the NPU."""

import math

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops, with_size
from lowerdeck.passes import Replacement, is_static, rewrite
from lowerdeck_ethosu.rules import MOST_REPEATS, axes_allowed, can_transpose


def as_three_axes(b: Builder, x: Value, axis: int) -> Value:
    """Reshape a value to [all axes before `axis`, `axis`, all axes after it]."""
    shape = x.type.max_shape
    return b.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))


@rewrite(ops.rescale, ops.table)
def leading_axes_as_one(b: Builder, node: Node) -> Replacement:
    """Merge the leading axes of a `rescale` or `table` that has more axes than the NPU takes."""
    x, *parameters = node.inputs
    if x.rank <= axes_allowed(node):
        return None
    return b.reshape(b.like(node, b.flatten(x, 0, x.rank - 2), *parameters), x.shape)


@rewrite(Trait.ELEMENTWISE)
def elementwise_on_few_axes(b: Builder, node: Node) -> Replacement:
    """Merge the leading axes of an elementwise operator that has too many, after broadcasting its
    operands along them.
    """
    shape, merged = node.output.shape, node.output.rank - axes_allowed(node) + 1
    if merged <= 1 or node.inputs[0].dtype.is_floating_point or not is_static(node):
        return None

    def flattened(x: Value) -> Value:
        is_shared = set(x.shape[:merged]) == {1}
        whole = x if is_shared else b.broadcast(x, (*shape[:merged], *x.shape[merged:]))
        return b.flatten(whole, 0, merged)

    return b.reshape(b.like(node, *map(flattened, node.inputs)), shape)


@rewrite(ops.slice, ops.pad, ops.concat)
def move_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """Slice, pad or join a tensor of too many axes along one axis at a time, with the axes before
    and after it merged.
    """
    x, attrs, shape = node.inputs[0], node.attrs, node.output.shape
    if x.rank <= axes_allowed(node) or not is_static(node):
        return None
    if node.op is ops.concat:
        parts = (as_three_axes(b, part, attrs.axis) for part in node.inputs)
        return b.reshape(b.concat(*parts, axis=1), shape)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            rows = as_three_axes(b, x, axis)
            if node.op is ops.slice:
                rows = b.narrow(rows, 1, attrs.starts[axis], size, attrs.steps[axis])
            else:
                rows = b.pad(rows, [(0, 0), attrs.padding[axis], (0, 0)], attrs.value)
            x = b.reshape(rows, with_size(x.shape, axis, size))
    return x


@rewrite(ops.broadcast)
def broadcast_in_steps(b: Builder, node: Node) -> Replacement:
    """Broadcast along one axis at a time, in steps of at most 16 copies."""
    (x,) = node.inputs
    if not is_static(node):
        return None
    for axis, size in enumerate(node.output.type.max_shape):
        rows = as_three_axes(b, x, axis)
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
    """Transpose by moving one axis at a time to the front. A tensor that is too large for that is
    split in halves.
    """
    (x,), order = node.inputs, list(node.attrs.order)
    if not is_static(node):
        return None
    # The longest rising run at the end of the order does not need to move.
    moved = max((end for end in range(1, x.rank) if order[end - 1] > order[end]), default=0)
    current = list(range(x.rank))
    for axis in reversed(order[:moved]):
        place = current.index(axis)
        current.insert(0, current.pop(place))
        shape = (x.shape[place], *with_size(x.shape, place))
        x = b.reshape(_swap_first_axes(b, as_three_axes(b, x, place)), shape)
    return x


def _swap_first_axes(b: Builder, x: Value) -> Value:
    if 1 in x.shape[:2]:
        return b.reshape(x, (x.shape[1], x.shape[0], x.shape[2]))
    if can_transpose(x):
        return b.swap_axes(x, 0, 1)
    length, axis = max((size, axis) for axis, size in enumerate(x.type.max_shape))
    half = length // 2
    halves = b.narrow(x, axis, 0, half), b.narrow(x, axis, half, length - half)
    return b.concat(*(_swap_first_axes(b, each) for each in halves), axis=(1, 0, 2)[axis])


@rewrite(ops.sum)
def sum_along_last_axis(b: Builder, node: Node) -> Replacement:
    """Sum integers along the last axis, after a transpose that moves the reduced axis there."""
    (x,), (axis, *others) = node.inputs, node.attrs.axes
    if others or x.dtype not in (torch.int32, torch.int64) or not is_static(node):
        return None
    return b.reshape(
        b.sum(b.swap_axes(as_three_axes(b, x, axis), 1, 2), axes=[2]), node.output.shape
    )
