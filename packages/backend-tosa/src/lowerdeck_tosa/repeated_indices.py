"""The pass that lets the last of several writes to one index win, as it does in PyTorch.

TOSA leaves a `SCATTER` undefined if an index repeats.
"""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Pass
from lowerdeck_tosa.rules import fill_of

_MOST_COMPARED = 4096
"""The most indices that are compared with each other. A longer `put` is split into several."""


def _are_distinct(indices: Value) -> bool:
    """Return whether indices are distinct constants, possibly plus one offset as in a cache."""
    if indices.type.max_elements == 1 or indices.made_by(ops.iota):
        return True
    if indices.data is not None:
        return len(indices.data.unique()) == indices.data.numel()
    if moved := indices.made_by(ops.reshape):
        return _are_distinct(moved.inputs[0])
    shifted = indices.made_by(ops.add)
    varying = [x for x in shifted.inputs if x.type.max_elements > 1] if shifted else []
    return len(varying) == 1 and _are_distinct(varying[0])


def _put_last(b: Builder, x: Value, indices: Value, values: Value, axis: int) -> Value:
    """Write with `put`, sending each write that a later one overrides to a spare slice."""
    length, count = x.type.max_shape[axis], indices.type.max_elements
    # The lookup fails on an index out of range, which could otherwise hit a spare slice.
    indices, order = b.take(b.iota(size=length), indices, axis=0), b.iota(size=count)
    repeats = b.equal(b.unsqueeze(indices, 1), indices)
    last_writes = b.squeeze(b.amax(b.where(repeats, order, 0), axes=[1]), 1)
    destinations = b.where(b.equal(last_writes, order), indices, b.add(order, length))
    written = b.put(b.pad_axis(x, axis, 0, count), destinations, values, axis=axis)
    return b.narrow(written, axis, 0, length)


def _without_repeats(b: Builder, node: Node) -> Value:
    (x, indices, values), axis = node.inputs, node.attrs.axis
    total = indices.type.max_elements
    for start in range(0, total, _MOST_COMPARED):
        count = min(_MOST_COMPARED, total - start)
        run = b.narrow(indices, 0, start, count), b.narrow(values, axis, start, count)
        x = _put_last(b, x, *run, axis)
    return x


def _resolve_repeats(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        for node in graph:
            if node.op is not ops.put or not all(x.type.is_static for x in node.inputs):
                continue
            if node.inputs[2].type.max_elements and not (
                _are_distinct(node.inputs[1]) or fill_of(node)
            ):
                b = Builder.at(graph, node)
                graph.replace_uses(node.output, _without_repeats(b, node))
                graph.erase(node)


REPEATED_INDICES = Pass("repeated-indices", _resolve_repeats)
"""The pass that resolves repeated indices. It follows `integers`, so data is plain integers."""
