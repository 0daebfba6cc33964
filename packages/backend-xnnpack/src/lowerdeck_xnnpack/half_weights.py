"""Stores the weights of a float16 or bfloat16 checkpoint in float16, to halve its file."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Quantization, Value, ops
from lowerdeck.passes import Pass
from lowerdeck.pte import SEPARATE_WEIGHTS

_FLOAT16 = Quantization(torch.float16)
_NEGLIGIBLE_ERROR = 2.0**-16
"""The relative error that a row may get where its smallest bfloat16 weights underflow float16."""
_ONE_ROUNDING = 2.0**-11


@dataclass
class _Weight:
    """A float32 constant, and the nodes of all methods that read it."""

    data: torch.Tensor
    uses: list[tuple[Graph, Node, Value]] = field(default_factory=list)
    half: torch.Tensor | None = None
    """The data in float16, if every reader takes that and it is close enough."""

    @property
    def layers(self) -> int:
        """The number of layers that read the constant."""
        return sum(_is_filter(node, value) for _, node, value in self.uses)

    @property
    def most_inline_bytes(self) -> int:
        """The bytes in the file if each layer keeps its own copy, and other readers share one."""
        copies = self.layers + (self.layers < len(self.uses))
        return copies * (self.data if self.half is None else self.half).nbytes


def _store_in_float16(compilation: Compilation) -> None:
    if not compilation.module.widened_from:
        return
    weights: dict[Hashable, _Weight] = {}
    for graph in compilation.module.graphs:
        for value in graph.constants():
            if (data := value.data) is not None and data.dtype == torch.float32 and data.dim() > 1:
                key = data.data_ptr(), data.shape, data.stride()
                uses = ((graph, node, value) for node in value.users)
                weights.setdefault(key, _Weight(data)).uses.extend(uses)
    for weight in weights.values():
        weight.half = _in_float16(compilation, weight)
    # A delegate with float16 weights holds all its weights inline. It shares none with other
    # delegates, and leaves none to a separate file.
    filters = [weight for weight in weights.values() if weight.layers]
    saves = sum(x.most_inline_bytes for x in filters) < sum(x.data.nbytes for x in filters)
    narrows_layers = saves and not compilation.options.get(SEPARATE_WEIGHTS.name)
    for weight in weights.values():
        if weight.half is not None and (narrows_layers or not weight.layers):
            for graph, node, value in weight.uses:
                _replace(graph, node, value, Value.constant(weight.half, value.name, _FLOAT16))


def _replace(graph: Graph, node: Node, old: Value, new: Value) -> None:
    if node.op is ops.take:
        b = Builder.at(graph, node)
        graph.replace_uses(node.output, b.convert(b.like(node, new, node.inputs[1]), None))
        graph.erase(node)
    else:
        graph.replace_uses(old, new, [node])


def _is_filter(node: Node, value: Value) -> bool:
    return node.op in (ops.linear, ops.conv, ops.conv_transpose) and node.inputs[1] is value


def _takes_float16(compilation: Compilation, node: Node, value: Value) -> bool:
    if not _is_filter(node, value):
        return node.op is ops.take and not node.attrs.axis
    inputs = [
        Value(x.type.quantized(_FLOAT16) if x is value else x.type, data=x.data)
        for x in node.inputs
    ]
    candidate = Node(node.op, inputs, node.attrs, [node.output.type], node.origin, node.precision)
    return compilation.lowerings.find(candidate) is not None


def _in_float16(compilation: Compilation, weight: _Weight) -> torch.Tensor | None:
    if not all(_takes_float16(compilation, node, value) for _, node, value in weight.uses):
        return None
    # A filter with a batch norm folded in is rounded again, in place of the convolution's result.
    # One that a rewrite has derived, such as Winograd's, has no name, and may amplify that error.
    may_round = all(
        node.op in (ops.conv, ops.conv_transpose) and value.name for _, node, value in weight.uses
    )
    stored = weight.data.half()
    errors, norms = (x.flatten(1).norm(dim=1) for x in (stored - weight.data, weight.data))
    is_close = (errors <= (_ONE_ROUNDING if may_round else _NEGLIGIBLE_ERROR) * norms).all()
    return stored if is_close else None


HALF_WEIGHTS = Pass("half-weights", _store_in_float16)
