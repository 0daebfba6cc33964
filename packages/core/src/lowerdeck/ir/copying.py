"""Copies nodes, graphs and modules exactly. The copies share their constants' data."""

from collections.abc import Iterable
from dataclasses import replace

from lowerdeck.ir.graph import Graph, Module, Node, Value
from lowerdeck.ir.op import Attrs


def copy_nodes(nodes: Iterable[Node], graph: Graph, copies: dict[Value, Value]) -> None:
    """Append a copy of each node to a graph, without folding any.

    `copies` maps the values that the nodes read to the graph's own, and gains the nodes' results.
    Constants need no entry.
    """
    for node in nodes:
        attrs = node.attrs
        if node.subgraphs:
            items = vars(attrs).items()
            attrs = Attrs({k: _copy_graph(x) if isinstance(x, Graph) else x for k, x in items})
        inputs, types = [_copy_of(x, copies) for x in node.inputs], [y.type for y in node.outputs]
        copy = Node(node.op, inputs, attrs, types, node.origin, node.precision)
        graph.insert(copy, graph.end)
        copies.update(zip(node.outputs, copy.outputs, strict=True))


def copy_module(module: Module) -> Module:
    """Return a module that passes can edit without changing the original."""
    methods = {name: replace(x, graph=_copy_graph(x.graph)) for name, x in module.methods.items()}
    return replace(module, methods=methods)


def _copy_graph(graph: Graph) -> Graph:
    copies: dict[Value, Value] = {}
    copy = Graph(_copy_of(x, copies) for x in graph.inputs)
    copy.states = {_copy_of(x, copies): state for x, state in graph.states.items()}
    copy_nodes(graph, copy, copies)
    updates = {copies[target]: _copy_of(y, copies) for target, y in graph.updates.items()}
    copy.set_results([_copy_of(y, copies) for y in graph.outputs], updates)
    return copy


def _copy_of(value: Value, copies: dict[Value, Value]) -> Value:
    if value not in copies:
        copies[value] = Value(value.type, data=value.data, name=value.name)
    return copies[value]
