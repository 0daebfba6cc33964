"""Finds the weights that layers and methods share, and the layers that share an input."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from lowerdeck.frontend.stored_tensors import memory_key
from lowerdeck.ir import Graph, Node, Quantization, Value, ops, raw_bytes
from lowerdeck.quantize.selection import Selection


@dataclass(frozen=True)
class Use:
    """A linear layer or a lookup that reads a matrix, and the format selected for it there."""

    graph: Graph
    node: Node
    format: Quantization

    @property
    def weight(self) -> Value:
        return self.node.inputs[0 if self.node.op is ops.take else 1]


@dataclass(eq=False)
class Matrix:
    """The float weights of some linear layers, in any methods, and their rounded form."""

    data: torch.Tensor
    format: Quantization
    layers: list[Use] = field(default_factory=list)
    lookups: list[Use] = field(default_factory=list)
    """The lookups that read the same matrix as their table."""
    rounded: Value | None = None


@dataclass(eq=False)
class Group:
    """Matrices whose layers share inputs, such as an attention's queries, keys and values."""

    matrices: list[Matrix]

    @property
    def columns(self) -> int:
        return self.matrices[0].data.shape[1]

    @property
    def inputs(self) -> dict[Value, list[Use]]:
        """Each value that the group's layers read, with those layers."""
        readers: dict[Value, list[Use]] = {}
        for matrix in self.matrices:
            for layer in matrix.layers:
                readers.setdefault(layer.node.inputs[0], []).append(layer)
        return readers


def find_matrices(selections: Iterable[tuple[Graph, Selection]], fixed: set[Node]) -> list[Matrix]:
    """Return each distinct matrix of the dynamic linear layers, once for each of its formats.

    A layer whose weights are also a quantized table takes the table's format, so that the file
    holds them once. The layers in `fixed` keep their own.
    """
    uses = [
        Use(graph, node, format)
        for graph, selection in selections
        for node, format in selection.weights.items()
        if (node.op is ops.linear and node in selection.dynamic)
        or (node.op is ops.take and format.axis == 0)
    ]
    contents = _contents([use.weight for use in uses])
    lookups = [use for use in uses if use.node.op is ops.take]
    table_formats = {contents[use.weight]: use.format for use in lookups}
    matrices: dict[Hashable, Matrix] = {}
    for use in uses:
        if use.node.op is ops.linear:
            assert use.weight.data is not None
            content = contents[use.weight]
            format = use.format if use.node in fixed else table_formats.get(content, use.format)
            matrices.setdefault((content, format), Matrix(use.weight.data, format)).layers.append(
                use
            )
    for use in lookups:
        if matrix := matrices.get((contents[use.weight], use.format)):
            matrix.lookups.append(use)
    return list(matrices.values())


def _contents(weights: Sequence[Value]) -> dict[Value, Hashable]:
    """Return a key for each weight's elements. Each method folds its own copy of some weights."""
    digests: dict[Hashable, bytes] = {}
    contents: dict[Value, Hashable] = {}
    for weight in weights:
        assert weight.data is not None
        if (key := memory_key(weight.data)) not in digests:
            digests[key] = hashlib.sha256(raw_bytes(weight.data)).digest()
        contents[weight] = weight.shape, digests[key]
    return contents


def group_by_input(matrices: Sequence[Matrix]) -> list[Group]:
    """Group the matrices that are connected through the inputs of their layers."""
    groups: dict[Matrix, Group] = {}
    first_readers: dict[Value, Matrix] = {}
    for matrix in matrices:
        groups[matrix] = Group([matrix])
        for layer in matrix.layers:
            other, own = (
                groups[first_readers.setdefault(layer.node.inputs[0], matrix)],
                groups[matrix],
            )
            if other is not own:
                other.matrices += own.matrices
                groups.update(dict.fromkeys(own.matrices, other))
    return list(dict.fromkeys(groups.values()))
