"""Stores a convolution's history channels-last, so that no step has to transpose it."""

from lowerdeck.ir import Builder, Graph, Node, State, Value, ops
from lowerdeck.passes import Replacement, rewrite

_ALONG_TIME = (ops.concat, ops.slice, ops.pad, ops.put)


def replace_state(graph: Graph, old: Value, new: Value, held: State, update: Value) -> None:
    """Put another state in the place of one that nothing reads any more."""
    graph.states = dict((new, held) if x is old else (x, each) for x, each in graph.states.items())
    updates = dict((new, update) if x is old else (x, y) for x, y in graph.updates.items())
    graph.set_results(graph.outputs, updates)
    graph.erase_unused()


def _order_for_conv(state: Value) -> tuple[int, ...] | None:
    """Return the order in which a convolution reads a state, after frames are joined to it."""
    pending, seen = [state], {state}
    while pending:
        x = pending.pop()
        for user in x.users:
            if user.op is ops.transpose and x is not state:
                if any(reader.op is ops.conv for reader in user.output.users):
                    return tuple(user.attrs.order)
            elif user.op in _ALONG_TIME and user.output not in seen:
                seen.add(user.output)
                pending.append(user.output)
    return None


def store_channels_last(graph: Graph) -> None:
    """Store each convolution's history transposed. `simplify` then cancels the transposes."""
    for old, held in list(graph.states.items()):
        if old not in graph.updates or not (order := _order_for_conv(old)):
            continue
        initial = held.initial.permute(order).contiguous()
        new = Value(old.type.with_shape(initial.shape), name=old.name)
        start = Builder(graph, next(iter(graph)), next(iter(old.users)).origin)
        graph.replace_uses(old, start.transpose(new, map(order.index, range(len(order)))))
        update = Builder(graph, origin=start.origin).transpose(graph.updates[old], order)
        replace_state(graph, old, new, State(held.name, initial), update)


@rewrite(ops.put)
def overwritten_tail_as_concat(b: Builder, node: Node) -> Replacement:
    """Rewrite a write to the end of a history that was just rolled or shifted as a `concat`."""
    (x, indices, values), axis = node.inputs, node.attrs.axis
    shifted = x.made_by(ops.concat, ops.put)
    if not shifted or shifted.attrs.axis != axis or indices.data is None or not x.type.is_static:
        return None
    length = x.type.max_shape[axis]
    kept = length - len(indices.data)
    if shifted.op is ops.concat:
        rest = shifted.inputs[0]
    else:
        rest, earlier = shifted.inputs[2], shifted.inputs[1].data
        if earlier is None or earlier.tolist() != list(range(kept)):
            return None
    is_tail = rest.shape[axis] == kept and indices.data.tolist() == list(range(kept, length))
    return b.concat(rest, values, axis=axis) if is_tail else None
