"""Merges and removes reshapes, transposes, slices, broadcasts and indexed writes."""

from lowerdeck.ir import Builder, Dim, Node, Trait, Value, dims, ops
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.passes.constants import integers
from lowerdeck.passes.permutations import Order, compose, inverse, matching_groups
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.reshape, ops.slice, ops.broadcast)
def drop_no_op(b: Builder, node: Node) -> Replacement:
    """Remove a reshape, slice or broadcast that keeps the shape."""
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


@rewrite(ops.reshape, ops.broadcast)
def merge_repeated(b: Builder, node: Node) -> Replacement:
    """Merge two reshapes in a row, or two broadcasts."""
    inner = node.inputs[0].made_by(node.op)
    return b.like(node, inner.inputs[0]) if inner else None


def merged_transpose(b: Builder, x: Value, order: Order) -> Value:
    """Transpose `x`, merging with the transpose that made `x` if there is one."""
    if inner := x.made_by(ops.transpose):
        return b.transpose(inner.inputs[0], compose(inner.attrs.order, order))
    return b.transpose(x, order)


@rewrite(ops.transpose)
def merge_transposes(b: Builder, node: Node) -> Replacement:
    """Merge two transposes in a row."""
    (x,) = node.inputs
    return merged_transpose(b, x, node.attrs.order) if x.made_by(ops.transpose) else None


@rewrite(ops.reshape)
def sink_transpose_below_reshape(b: Builder, node: Node) -> Replacement:
    """Swap a transpose with the reshape after it, so that it can meet and cancel another.

    This is possible when the reshape only regroups axes that were adjacent before the transpose.
    """
    (x,), shape = node.inputs, node.output.shape
    inner = x.made_by(ops.transpose)
    if not inner or not x.only_user or not (groups := matching_groups(x.shape, shape)):
        return None
    source, order = inner.inputs[0], inner.attrs.order
    filled = [axis for axis, size in enumerate(source.shape) if size != 1]
    runs = [([filled.index(order[axis]) for axis in old], new) for old, new in groups]
    if any(run != list(range(run[0], run[0] + len(run))) for run, _ in runs):
        return None
    # Axes of size 1 keep their positions, and the others fill the rest in the source's order.
    moved = iter([axis for _, new in sorted(runs) for axis in new])
    stored = [axis if size == 1 else next(moved) for axis, size in enumerate(shape)]
    return b.transpose(b.reshape(source, (shape[axis] for axis in stored)), inverse(stored))


@rewrite(ops.slice)
def merge_slices(b: Builder, node: Node) -> Replacement:
    """Merge two slices in a row."""
    inner = node.inputs[0].made_by(ops.slice)
    if not inner or node.output.type.is_static != inner.output.type.is_static:
        return None
    axes = list(
        zip(inner.attrs.starts, inner.attrs.steps, node.attrs.starts, node.attrs.steps, strict=True)
    )
    starts = [first + stride * start for first, stride, start, _ in axes]
    return b.like(
        node, inner.inputs[0], starts=starts, steps=[stride * step for _, stride, _, step in axes]
    )


@rewrite(ops.slice)
def slice_of_one_part(b: Builder, node: Node) -> Replacement:
    """Rewrite a slice that lies inside one input of a concatenation as a slice of that input."""
    joined = node.inputs[0].made_by(ops.concat)
    if not joined:
        return None
    axis = joined.attrs.axis
    start: Dim = node.attrs.starts[axis]
    reach = (node.attrs.sizes[axis] - 1) * node.attrs.steps[axis]
    for part in joined.inputs:
        if dims.lower(start) < 0:
            break
        if dims.upper(start + reach - part.shape[axis]) < 0:
            return b.like(node, part, starts=with_size(node.attrs.starts, axis, start))
        start -= part.shape[axis]
    return None


@rewrite(ops.slice)
def slice_before_broadcast(b: Builder, node: Node) -> Replacement:
    """Move a slice ahead of a broadcast, so that fewer elements are repeated."""
    repeated = node.inputs[0].made_by(ops.broadcast)
    if not repeated:
        return None
    (x,) = repeated.inputs
    starts = [
        0 if size == 1 else start for size, start in zip(x.shape, node.attrs.starts, strict=True)
    ]
    sizes = [1 if size == 1 else kept for size, kept in zip(x.shape, node.attrs.sizes, strict=True)]
    return b.broadcast(b.like(node, x, starts=starts, sizes=sizes), node.output.shape)


def without_broadcast(value: Value) -> Value:
    repeated = value.made_by(ops.broadcast)
    return repeated.inputs[0] if repeated else value


@rewrite(Trait.ELEMENTWISE)
def broadcast_last(b: Builder, node: Node) -> Replacement:
    """Move broadcasts after an elementwise operator, which then computes on the small operands.

    The broadcast disappears if one operand has the full shape.
    """
    operands = tuple(map(without_broadcast, node.inputs))
    return (
        None if operands == node.inputs else b.broadcast(b.like(node, *operands), node.output.shape)
    )


@rewrite(ops.take)
def take_as_slice(b: Builder, node: Node) -> Replacement:
    """Rewrite a `take` whose indices ascend in equal steps as a slice."""
    (x, indices), axis = node.inputs, node.attrs.axis
    while reshaped := indices.made_by(ops.reshape):
        indices = reshaped.inputs[0]
    if counting := indices.made_by(ops.iota):
        start, size, step = 0, counting.attrs.size, 1
    elif span := as_range(indices):
        start, size, step = span.start, len(span), span.step
    else:
        return None
    if dims.upper(start + (size - 1) * step - x.shape[axis]) >= 0:
        return None
    return b.reshape(b.narrow(x, axis, start, size, step), node.output.shape)


def as_range(indices: Value) -> range | None:
    """Return constant indices as a `range`, or None if they do not ascend in equal steps."""
    listed = integers(indices)
    if not listed or listed[0] < 0:
        return None
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    span = range(listed[0], listed[-1] + 1, max(step, 1))
    return span if len(span) == len(listed) and list(span) == listed else None


@rewrite(ops.put)
def drop_overwritten(b: Builder, node: Node) -> Replacement:
    """Drop data that a `put` overwrites: all of its input, or an earlier `put` to the same indices.

    `y[a:b] += 1`, for example, writes the same slices twice.
    """
    (x, indices, values), axis = node.inputs, node.attrs.axis
    span = as_range(indices)
    if span and len(span) == x.shape[axis]:
        return values
    earlier = x.made_by(ops.put)
    if not earlier or earlier.attrs.axis != axis:
        return None
    has_same_indices = earlier.inputs[1] is indices or (
        span and as_range(earlier.inputs[1]) == span
    )
    return b.like(node, earlier.inputs[0], indices, values) if has_same_indices else None


@rewrite(ops.put)
def keep_last_writes(b: Builder, node: Node) -> Replacement:
    """Keep only the last write to each constant index, since some targets allow no repeats."""
    (x, indices, values), axis = node.inputs, node.attrs.axis
    last = {index: turn for turn, index in enumerate(integers(indices) or ())}
    if len(last) in (0, indices.shape[0]):
        return None
    kept = b.take(values, b.constant(list(last.values())), axis=axis)
    return b.like(node, x, b.constant(list(last)), kept)


@rewrite(ops.slice)
def read_what_was_put(b: Builder, node: Node) -> Replacement:
    """Replace a slice of exactly what a `put` wrote by the written values."""
    written = node.inputs[0].made_by(ops.put)
    if not written or not (span := as_range(written.inputs[1])):
        return None
    axis, values = written.attrs.axis, written.inputs[2]
    has_same_indices = (node.attrs.starts[axis], node.attrs.steps[axis]) == (span.start, span.step)
    return values if has_same_indices and values.shape == node.output.shape else None
