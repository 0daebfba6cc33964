"""Names the nodes that a compile gives more precision of its own accord, and widens their ports."""

from collections import Counter
from collections.abc import Mapping

import torch

from lowerdeck.backend import Scheme
from lowerdeck.ir import Graph, Node, Value
from lowerdeck.quantize.layer_schemes import call_key

NodeKey = tuple[str, str, str, int]
"""Identifies a node in every import of a model: its method, its call, its operator, and a count."""

Raised = Mapping[NodeKey, str]
"""For some nodes, `float` or the name of a more precise scheme."""


def node_keys(method: str, graph: Graph) -> dict[Node, NodeKey]:
    """Return the key of each node of a method's float graph."""
    counts: Counter[tuple[str, str]] = Counter()
    keys = {}
    for node in graph.all_nodes():
        kind = call_key(node), node.op.name
        keys[node] = method, *kind, counts[kind]
        counts[kind] += 1
    return keys


def widened_boundary(
    graph: Graph,
    boundary: Mapping[Value, torch.dtype],
    raised: Mapping[Node, Scheme | None],
    may_change_io: bool,
) -> dict[Value, torch.dtype]:
    """Give the state, and if allowed the inputs and outputs, the type of the raised nodes there."""
    widened = dict(boundary)
    for value in boundary:
        if value not in graph.states and not may_change_io:
            continue
        written = graph.updates.get(value, value)
        for node in (written.producer, *(() if value.producer else value.users)):
            if node is None or node not in raised or value not in widened:
                continue
            if (scheme := raised[node]) and scheme.activations:
                widened[value] = scheme.activations
            else:
                del widened[value]
    return widened


def precision_name(scheme: Scheme | None) -> str:
    """Return what the report calls the precision that a node is raised to. None is float."""
    if scheme and scheme.activations:
        return f"{8 * scheme.activations.itemsize} bits"
    return scheme.name if scheme else "float"
