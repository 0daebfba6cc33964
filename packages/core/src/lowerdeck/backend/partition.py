"""Splits a graph into regions that a target runs, and the nodes that run between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lowerdeck.ir import Graph, Node, Value, ops
from lowerdeck.ir.data_sizes import data_sizes_of, size_definitions


@dataclass(frozen=True)
class Region:
    """Nodes that a target runs as one unit."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    """The values that the nodes read from outside the region, except constants."""
    outputs: list[Value]
    """The results that are read outside the region, or are not read at all. They are in the order
    of a call's arguments, which a backend may change before it encodes the region.
    """

    @staticmethod
    def around(nodes: Sequence[Node]) -> "Region":
        """Return the region of `nodes`, with the inputs and outputs that follow from them."""
        members = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = [
            value for value in read if value.producer not in members and not value.is_constant
        ]
        results = (value for node in nodes for value in node.outputs)
        outputs = [v for v in results if not v.users or not members.issuperset(v.users)]
        return Region(nodes, inputs, outputs)


_ALIASES = (ops.reshape, ops.reinterpret)

Step = Region | Node
"""One step of a method: a region, a node with nested graphs, or a node off the target."""


def partition(graph: Graph, is_accepted: Callable[[Node], object], max_ports: int) -> list[Step]:
    """Return the graph's steps in running order, with as few regions as its dependencies allow.

    Each node goes to the earliest stage in which it can run. Odd stages become regions, and even
    stages hold the nodes that run alone. No region has more than `max_ports` inputs and outputs.
    """
    joinable = {node for node in graph if is_accepted(node) and not node.subgraphs}
    feeds_region = _aliases_read_by(joinable, graph)
    definitions = size_definitions(graph)
    stage_of: dict[Node, int] = {}
    stages: dict[int, list[Node]] = {}
    for node in graph:
        before = [value.producer for value in node.inputs if value.producer]
        if definitions:
            before += [definitions[size] for size in data_sizes_of(node) & definitions.keys()]
        if node.op is ops.put:
            # A put that runs after the other readers of the old value can write in place.
            before += [user for user in node.inputs[0].users if user in stage_of]
        elif node.subgraphs:
            # So can a branch or a loop that writes state.
            written = (x for x in node.inputs if x in graph.states)
            before += [user for x in written for user in x.users if user in stage_of]
        earliest = max((stage_of[other] for other in before), default=0)
        in_region = node in joinable
        if node.op in _ALIASES and earliest % 2 == 0:
            in_region &= node in feeds_region
        stage_of[node] = earliest + (earliest % 2 != in_region)
        stages.setdefault(stage_of[node], []).append(node)

    steps: list[Step] = []
    for number, nodes in sorted(stages.items()):
        # Between other steps a reshape is a free alias, while a region would copy the data.
        only_reshapes = len(stages) > 1 and all(node.op in _ALIASES for node in nodes)
        steps += nodes if number % 2 == 0 or only_reshapes else _bounded_regions(nodes, max_ports)
    return steps


def _aliases_read_by(joinable: set[Node], graph: Graph) -> set[Node]:
    """Return the reshapes and reinterpretations that are worth including in a region.

    These feed a computation of the target, or are reshapes of the graph's outputs.
    """
    found: set[Node] = set()
    for node in reversed([node for node in graph if node.op in _ALIASES]):
        if any(
            user in found
            or (user in joinable and user.op not in _ALIASES)
            or (user is graph.end and node.op is ops.reshape)
            for user in node.output.users
        ):
            found.add(node)
    return found


def _bounded_regions(nodes: Sequence[Node], max_ports: int) -> Iterator[Region]:
    """Halve `nodes` until each region has at most `max_ports` inputs and outputs."""
    region = Region.around(nodes)
    if len(region.inputs) + len(region.outputs) <= max_ports or len(nodes) == 1:
        yield region
    else:
        yield from _bounded_regions(nodes[: len(nodes) // 2], max_ports)
        yield from _bounded_regions(nodes[len(nodes) // 2 :], max_ports)
