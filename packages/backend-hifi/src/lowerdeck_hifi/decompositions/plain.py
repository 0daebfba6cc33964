"""Rewrites of elementwise operators, products and data movement into variants with a kernel."""

import math

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_hifi import operators
from lowerdeck_hifi.lowerings.movement import MOST_PARTS


@rewrite(ops.matmul, operators.scaled_matmul)
def transpose_second_operand(b: Builder, node: Node) -> Replacement:
    """Transpose the second operand of a `matmul`, so that the kernel reads both along memory."""
    left, right = node.inputs
    if node.attrs.transpose_b:
        return None
    if 1 in right.shape[-2:]:
        columns = b.reshape(right, (*right.shape[:-2], right.shape[-1], right.shape[-2]))
    else:
        columns = b.swap_axes(right, right.rank - 2, right.rank - 1)
    return b.like(node, left, columns, transpose_b=True)


@rewrite(ops.where)
def broadcast_condition(b: Builder, node: Node) -> Replacement:
    """Broadcast the condition of a `where` to the result's shape. If the other two operands are
    both smaller along some axis, broadcast one of them too.
    """
    (condition, chosen, other), shape = node.inputs, node.output.shape
    if tuple(map(max, chosen.type.max_shape, other.type.max_shape)) != shape:
        chosen = b.broadcast(chosen, shape)
    return b.where(b.broadcast(condition, shape), chosen, other)


@rewrite(ops.logical_and, ops.logical_or)
def broadcast_booleans(b: Builder, node: Node) -> Replacement:
    """Rewrite a broadcasting `logical_and` or `logical_or` as `minimum` or `maximum`."""
    if node.inputs[0].dtype != torch.bool:
        return None
    return b.apply(ops.minimum if node.op is ops.logical_and else ops.maximum, *node.inputs)


@rewrite(ops.concat)
def join_in_groups(b: Builder, node: Node) -> Replacement:
    """Rewrite a `concat` of more than ten tensors as a tree that joins ten at a time."""
    parts, axis = list(node.inputs), node.attrs.axis
    while len(parts) > MOST_PARTS:
        starts = range(0, len(parts), MOST_PARTS)
        parts = [b.concat(*parts[start : start + MOST_PARTS], axis=axis) for start in starts]
    return b.concat(*parts, axis=axis)


@rewrite(ops.pad)
def pad_by_joining(b: Builder, node: Node) -> Replacement:
    """Rewrite a `pad` as a `concat` of the input with blocks of the constant, along each axis."""
    (x,) = node.inputs
    for axis, sides in enumerate(node.attrs.padding):
        before, after = (
            b.full((*x.shape[:axis], side, *x.shape[axis + 1 :]), node.attrs.value, x.dtype)
            for side in sides
        )
        x = b.concat(before, x, after, axis=axis)
    return x


@rewrite(ops.transpose)
def transpose_in_steps(b: Builder, node: Node) -> Replacement:
    """Rewrite a `transpose` of many axes as several of four axes. Each moves one group of adjacent
    axes to its final place.
    """
    (x,) = node.inputs
    if not x.type.is_static:
        return None
    shape = x.type.max_shape
    current = [axis for axis, size in enumerate(shape) if size != 1]
    wanted = [axis for axis in node.attrs.order if axis in current]
    for done in range(len(wanted)):
        start = stop = current.index(wanted[done])
        while current[stop:][:1] == wanted[done + stop - start :][:1] != []:
            stop += 1
        if start != done:
            groups = current[:done], current[done:start], current[start:stop], current[stop:]
            sizes = [math.prod(shape[axis] for axis in group) for group in groups]
            x = b.swap_axes(b.reshape(x, sizes), 1, 2)
            current = [*groups[0], *groups[2], *groups[1], *groups[3]]
    return b.reshape(x, node.output.shape)
