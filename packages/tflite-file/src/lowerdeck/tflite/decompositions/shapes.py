"""Rewrites that bring an operator to the ranks, paddings and indices that its kernel takes."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, dims, ops, with_size
from lowerdeck.passes import Replacement, rewrite

_MOST_AXES = 4


def _around(b: Builder, x: Value, axis: int) -> Value:
    """Reshape a value to three axes: all before one axis, that axis, and all after it."""
    before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    return b.reshape(x, (before, x.shape[axis], after))


def _restored(b: Builder, folded: Value, original: Value, axis: int) -> Value:
    """Undo `_around`, after the middle axis may have changed its size."""
    return b.reshape(folded, with_size(original.shape, axis, folded.shape[1]))


@rewrite(Trait.ELEMENTWISE)
def elementwise_on_vectors(b: Builder, node: Node) -> Replacement:
    """Compute an elementwise operator of many axes on flat operands, after broadcasting them."""
    shape = node.output.shape
    if len(shape) <= _MOST_AXES:
        return None
    operands = (
        b.flatten(x if x.type.max_elements == 1 else b.broadcast(x, shape)) for x in node.inputs
    )
    return b.reshape(b.like(node, *operands), shape)


@rewrite(ops.slice, ops.pad, ops.broadcast, ops.sum, ops.mean, ops.amax, ops.amin)
def one_axis_at_a_time(b: Builder, node: Node) -> Replacement:
    """Apply an operator of many axes to one after another, each between two merged axes."""
    (x,), attrs = node.inputs, node.attrs
    if x.rank <= _MOST_AXES:
        return None
    for axis, size in enumerate(node.output.shape):
        if size == x.shape[axis]:
            continue
        folded = _around(b, x, axis)
        if node.op is ops.slice:
            folded = b.narrow(folded, 1, attrs.starts[axis], size, attrs.steps[axis])
        elif node.op is ops.pad:
            folded = b.pad(folded, [(0, 0), attrs.padding[axis], (0, 0)], attrs.value)
        elif node.op is ops.broadcast:
            folded = b.broadcast(folded, with_size(folded.shape, 1, size))
        else:
            folded = b.like(node, folded, axes=[1])
        x = _restored(b, folded, x, axis)
    return x


@rewrite(ops.concat, ops.cumsum, ops.argmax, ops.argmin, ops.take, ops.put)
def around_one_axis(b: Builder, node: Node) -> Replacement:
    """Merge the axes before and after the one along which an operator of many axes works."""
    if max(x.rank for x in (*node.inputs, node.output)) <= _MOST_AXES:
        return None
    is_reduction = Trait.REDUCTION in node.op.traits
    axis = node.attrs.axes[0] if is_reduction else node.attrs.axis
    has_indices = node.op in (ops.take, ops.put)
    operands = [
        b.flatten(x) if has_indices and position == 1 else _around(b, x, axis)
        for position, x in enumerate(node.inputs)
    ]
    middle = {"axes": [1]} if is_reduction else {"axis": 1}
    return b.reshape(b.like(node, *operands, **middle), node.output.shape)


@rewrite(ops.softmax, ops.log_softmax, ops.linear)
def rows_of_a_matrix(b: Builder, node: Node) -> Replacement:
    """Merge all but the last of many axes, for an operator that works row by row."""
    x, *parameters = node.inputs
    if x.rank <= _MOST_AXES:
        return None
    return b.reshape(b.like(node, b.flatten(x, 0, x.rank - 1), *parameters), node.output.shape)


@rewrite(ops.matmul)
def matmul_on_one_batch_axis(b: Builder, node: Node) -> Replacement:
    """Merge the many batch axes of a matrix product, after broadcasting them."""
    shape = node.output.shape
    if len(shape) <= _MOST_AXES:
        return None
    whole = (b.broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in node.inputs)
    return b.reshape(b.like(node, *(b.flatten(x, 0, x.rank - 2) for x in whole)), shape)


@rewrite(ops.transpose)
def transpose_in_steps(b: Builder, node: Node) -> Replacement:
    """Transpose many axes by moving one after another to its place."""
    (x,), current = node.inputs, list(range(node.output.rank))
    if x.rank <= _MOST_AXES:
        return None
    for place, axis in enumerate(node.attrs.order):
        if (found := current.index(axis)) == place:
            continue
        sizes = [node.inputs[0].shape[each] for each in current]
        groups = sizes[:place], sizes[place:found], [sizes[found]], sizes[found + 1 :]
        x = b.transpose(b.reshape(x, map(dims.product, groups)), (0, 2, 1, 3))
        current.insert(place, current.pop(found))
    return b.reshape(x, node.output.shape)


@rewrite(ops.put)
def put_by_lookup(b: Builder, node: Node) -> Replacement:
    """Write several slices by looking up each position's last new value, or else its old one."""
    (x, indices, values), axis = node.inputs, node.attrs.axis
    length, (count,) = x.shape[axis], indices.shape
    if count == 1 or max(dims.upper(length), dims.upper(count)) > 1 << 22:
        return None
    if indices.data is not None and isinstance(length, int):
        sources = torch.arange(length)
        if bool(((indices.data < 0) | (indices.data >= length)).any()):
            return None
        sources[indices.data] = length + torch.arange(len(indices.data))
        return b.take(b.concat(x, values, axis=axis), b.constant(sources), axis=axis)
    is_valid = b.logical_and(b.less_equal(0, indices), b.less(indices, length))
    b.check(is_valid, message=f"An index is out of range: {node.origin}")
    positions = b.cast(b.iota(size=length), torch.float32)
    new = b.add(b.cast(b.iota(size=count), torch.float32), length)
    hits = b.equal(b.unsqueeze(positions, 1), b.cast(indices, torch.float32))
    chosen = b.amax(b.where(hits, new, b.unsqueeze(positions, 1)), axes=[1])
    return b.take(
        b.concat(x, values, axis=axis), b.cast(b.squeeze(chosen, 1), torch.int32), axis=axis
    )
