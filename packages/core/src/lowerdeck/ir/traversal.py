"""Finds the nodes that values depend on."""

from collections.abc import Container, Iterable

from lowerdeck.ir.graph import Node, Value


def ancestors(values: Iterable[Value], stop_at: Container[Value] = ()) -> set[Node]:
    """Return the nodes that compute `values`, directly or not, without looking past `stop_at`."""
    nodes: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.producer and value.producer not in nodes and value not in stop_at:
            nodes.add(value.producer)
            pending += value.producer.inputs
    return nodes
