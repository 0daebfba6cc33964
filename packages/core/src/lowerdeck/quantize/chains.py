"""Finds elementwise chains of one input, such as `x * sigmoid(x)`, that one table can compute."""

from collections.abc import Collection

import torch

from lowerdeck.ir import Graph, Node, Trait, Value, ops
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.passes import uniform


def inside_chains(graph: Graph, quantized: Collection[Node]) -> set[Value]:
    """Return the values that only their own chain reads, and that therefore need no range."""
    links = {node for node in graph if node in quantized and _is_link(node)}
    inside = {node.output for node in links}
    while True:
        source: dict[Value, Value] = {}
        chained: set[Node] = set()
        for node in filter(links.__contains__, graph):
            start, *others = {source.get(x, x) for x in node.inputs if not x.is_constant}
            gives_float = node.output in inside or node.output.dtype == torch.float32
            if not others and start.dtype == torch.float32 and gives_float:
                chained.add(node)
                if node.output in inside:
                    source[node.output] = start
        still_inside = {value for value in source if chained.issuperset(value.users)}
        if still_inside == inside:
            return inside
        inside = still_inside


def _is_link(node: Node) -> bool:
    """Return whether a node can be part of a chain: elementwise, with only scalar constants."""
    if Trait.ELEMENTWISE not in node.op.traits or node.op is ops.fake_quantize:
        return False
    # A clamp right after a layer costs nothing, and narrows the range that the table must cover.
    if node.op is ops.clamp and node.inputs[0].made_by(*LAYERS):
        return False
    return not all(x.is_constant for x in node.inputs) and all(
        uniform(x) is not None if x.is_constant else x.shape == node.output.shape
        for x in node.inputs
    )
