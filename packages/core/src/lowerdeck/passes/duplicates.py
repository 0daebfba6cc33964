"""Common-subexpression elimination."""

from collections.abc import Hashable

import torch

from lowerdeck.ir import Graph, Node, Value
from lowerdeck.ir.types import raw_bytes

_COMPARED_ELEMENTS = 4096
"""Constants up to this size are compared by content, and larger ones by memory address."""


def merge_duplicates(graph: Graph) -> None:
    """Merge equal constants, and nodes that apply the same operator to the same inputs."""
    constants: dict[Hashable, Value] = {}
    for value in graph.constants():
        assert value.data is not None
        graph.replace_uses(value, constants.setdefault((value.quant, _identity(value.data)), value))
    nodes: dict[Hashable, Node] = {}
    for node in graph:
        first = nodes.setdefault((node.op, node.inputs, node.attrs.key(), node.output.quant), node)
        if first is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                graph.replace_uses(old, new)
            graph.erase(node)


def _identity(data: torch.Tensor) -> Hashable:
    if data.numel() > _COMPARED_ELEMENTS:
        return data.dtype, data.shape, data.data_ptr(), data.stride()
    return data.dtype, data.shape, bytes(raw_bytes(data))
