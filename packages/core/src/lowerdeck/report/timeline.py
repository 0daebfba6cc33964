"""Computes how much memory a method's tensors hold at each step, for the report's chart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from lowerdeck.backend import Buffer
from lowerdeck.ir import Graph, Node, Value, ops


@dataclass(frozen=True)
class Timeline:
    """The memory in use at each step of a method."""

    bytes_by_step: Sequence[int]
    peak_step: int
    at_peak: Sequence[Buffer]
    """The buffers that are live at the peak step, the largest first."""


def timeline(buffers: Sequence[Buffer]) -> Timeline:
    """Add up the sizes of the live buffers at each step."""
    steps = max((buffer.last for buffer in buffers), default=0) + 1
    spans = {b: (0, steps - 1) if b.is_persistent else (b.first, b.last) for b in buffers}
    changes = [0] * (steps + 1)
    for buffer, (first, last) in spans.items():
        changes[first] += buffer.size
        changes[last + 1] -= buffer.size
        if buffer.anchor:
            # While the buffer that this one lies in is live, that already counts these bytes.
            outer, _ = buffer.anchor
            changes[outer.first] -= buffer.size
            changes[outer.last + 1] += buffer.size
    totals = list(accumulate(changes[:-1]))
    peak = totals.index(max(totals))
    live = {buffer: None for buffer, (first, last) in spans.items() if first <= peak <= last}
    alive = (buffer for buffer in live if not (buffer.anchor and buffer.anchor[0] in live))
    return Timeline(totals, peak, sorted(alive, key=lambda buffer: -buffer.size))


def buffers_in_order(graph: Graph) -> list[Buffer]:
    """Return the buffers that a graph needs if its nodes run one by one.

    This approximates the memory plan of a target that does not reveal its own.
    """
    owners = {
        x: Buffer(x.type.max_bytes, 0, 0, x in graph.states, value=x)
        for x in (*graph.inputs, *graph.states)
    }
    for step, node in enumerate((*graph, graph.end)):
        for x in owners.keys() & node.inputs:
            owners[x].last = step
        owners.update(_results(node, step, owners))
    return list(dict.fromkeys(owners.values()))


def _results(node: Node, step: int, owners: dict[Value, Buffer]) -> Iterator[tuple[Value, Buffer]]:
    """Yield each result of a node with its buffer: the operand's, if the node works in place."""
    for y in node.outputs:
        source = node.inputs[0] if node.inputs else y
        is_in_place = node.op in (ops.reshape, ops.reinterpret, ops.put) or (
            node.op is ops.clamp and source.only_user
        )
        shared = owners.get(source) if is_in_place else None
        yield y, shared or Buffer(y.type.max_bytes, step, step, value=y)
