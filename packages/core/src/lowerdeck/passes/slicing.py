"""Moves a slice ahead of the layers that make its input, which then compute only what is kept."""

from collections.abc import Iterable

from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops, with_size
from lowerdeck.passes.convolutions import conv_at
from lowerdeck.passes.permutations import matching_groups
from lowerdeck.passes.rewriting import replace_node

_BY_ROWS = (ops.linear, ops.layer_norm, ops.rms_norm, ops.softmax, ops.log_softmax)

# Each move may add a slice, which is a copy, so a slice may keep at most this share of its axis.
LARGEST_SHARE = 0.5


def slice_early(graph: Graph) -> None:
    """Move each small slice ahead of the operators that make its input, as far as possible.

    The graph is walked backwards, so all users of a value have become slices by the time that its
    producer is visited.
    """
    for node in reversed(list(graph)):
        if node.is_erased or len(node.outputs) != 1 or not (found := _only_slice(node.output)):
            continue
        if kept := _on_slice(Builder.at(graph, node), node, *found):
            for user in list(dict.fromkeys(node.output.users)):
                replace_node(graph, user, [kept], "slice_early")


def _on_slice(b: Builder, node: Node, axis: int, start: int, size: int) -> Value | None:
    """Compute a slice of a node's result from slices of its operands, if that is possible."""
    if node.op is ops.conv and 0 < axis < node.output.rank - 1 and node.inputs[0].type.is_static:
        kept = [range(each) for each in node.output.type.max_shape[1:-1]]
        kept[axis - 1] = range(start, start + size)
        return conv_at(b, node, kept, skips_gaps=False)
    if not (axes := operand_axes(node, axis)):
        return None
    operands = [
        b.narrow(x, axes[index], start, size) if index in axes else x
        for index, x in enumerate(node.inputs)
    ]
    shape = with_size(node.output.shape, axis, size)
    return b.like(node, *operands, **{"shape": shape} if node.op is ops.reshape else {})


def _only_slice(value: Value) -> tuple[int, int, int] | None:
    """Return the axis, start and size of the one small static slice that all users read, if any."""
    users = list(value.users)
    if not users or any(user.op is not ops.slice for user in users):
        return None
    if len({user.attrs.key() for user in users}) > 1 or set(users[0].attrs.steps) != {1}:
        return None
    starts, sizes = users[0].attrs.starts, users[0].attrs.sizes
    axes = [axis for axis, size in enumerate(sizes) if size != value.shape[axis]]
    if len(axes) != 1 or not all(isinstance(each[axes[0]], int) for each in (starts, sizes)):
        return None
    (axis,) = axes
    is_small = 0 < sizes[axis] <= LARGEST_SHARE * value.type.max_shape[axis]
    return (axis, starts[axis], sizes[axis]) if is_small else None


def operand_axes(node: Node, axis: int) -> dict[int, int]:
    """Map the index of each operand to its axis that becomes `axis` of the result.

    The map is empty if positions along that axis affect each other, so that no slice can move.
    """
    op, last = node.op, node.output.rank - 1

    def unless_broadcast(indices: Iterable[int]) -> dict[int, int]:
        return {index: axis for index in indices if node.inputs[index].shape[axis] != 1}

    if Trait.ELEMENTWISE in op.traits and all(x.rank == last + 1 for x in node.inputs):
        return unless_broadcast(range(len(node.inputs)))
    if (op in _BY_ROWS and axis != last) or (op is ops.matmul and axis == last - 1):
        return {0: axis}
    if op is ops.attention and axis == last - 1 and not node.attrs.causal:
        return unless_broadcast([0, *range(3, len(node.inputs))])
    if op is ops.transpose:
        return {0: node.attrs.order[axis]}
    if op is ops.reshape:
        groups = matching_groups(node.inputs[0].shape, node.output.shape) or ()
        return next(({0: old[0]} for old, new in groups if new == [axis] and len(old) == 1), {})
    return {}
