"""Computes a float16 or bfloat16 checkpoint in float32, between casts at its inputs and outputs.

Rounding each operator's result to 16 bits, as PyTorch does, costs two casts for each operator on a
target that computes in float32. It also hides the layers from the quantizer.
"""

from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Compilation
from lowerdeck.frontend.stored_tensors import MemoryKey, memory_key
from lowerdeck.ir import (
    Builder,
    Graph,
    Method,
    Node,
    Origin,
    Port,
    TensorType,
    Value,
    ops,
)
from lowerdeck.ir.op import Attrs
from lowerdeck.ir.ops.aten_call import aten_name
from lowerdeck.ir.ops.layers import LAYERS

_HALF_TYPES = (torch.float16, torch.bfloat16)
_WITH_WEIGHTS = (*LAYERS, ops.lstm, ops.gru, ops.rnn)
# The results of these PyTorch operators depend on their operands' format, not only on their values.
_FORMAT_DEPENDENT = ("view", "view_copy", "nextafter", "frexp", "_grouped_mm")


def widen_half_model(compilation: Compilation, is_quantized: bool) -> None:
    """Make a model with 16-bit layers compute in float32, until `restore_half_types`.

    Unless it is to be quantized, a model stays as it is on a target that runs such layers itself.
    """
    module = compilation.module
    layers = [node for graph in module.graphs for node in _half_layers(graph, is_quantized)]
    if not layers:
        return
    dtype = layers[0].output.dtype
    if not is_quantized and (
        not _can_cast(compilation, dtype) or _has_half_layers(compilation, dtype)
    ):
        return
    module.widened_from = dtype
    copies: dict[MemoryKey, torch.Tensor] = {}
    for state in module.states:
        state.initial = state.initial.to(_wide(state.initial.dtype))
    for method in module.methods.values():
        method.graph = _widened(method.graph, copies)
        method.inputs = list(map(_wide_port, method.inputs))
        method.outputs = list(map(_wide_port, method.outputs))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALF_TYPES else dtype


def _wide_type(type: TensorType) -> TensorType:
    return replace(type, dtype=_wide(type.dtype))


def _half_layers(graph: Graph, with_any_weights: bool) -> list[Node]:
    """Return the 16-bit layers: all, or only those whose weights do not depend on the inputs."""
    varying = {*graph.inputs, *graph.states}
    layers = []
    for node in graph:
        if node.op in _WITH_WEIGHTS and node.output.dtype in _HALF_TYPES:
            has_weights = any(x.rank > 1 and x not in varying for x in node.inputs[1:])
            layers += [node] if has_weights or with_any_weights else []
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return layers


def _can_cast(compilation: Compilation, dtype: torch.dtype) -> bool:
    x, fallback = Value(TensorType(dtype, (2,))), compilation.target.fallback
    cast = Builder(Graph([x])).cast(x, torch.float32).producer
    assert cast
    return bool(compilation.lowerings.find(cast) or (fallback and fallback.kernels.find(cast)))


def _has_half_layers(compilation: Compilation, dtype: torch.dtype) -> bool:
    """Return whether the target has a matrix product of this 16-bit type."""
    x = Value(TensorType(dtype, (1, 2, 2)))
    product = Builder(Graph([x])).matmul(x, x).producer
    assert product
    return compilation.lowerings.find(product) is not None


def _widened(source: Graph, copies: dict[MemoryKey, torch.Tensor]) -> Graph:
    """Return a graph's float32 counterpart. `copies` shares widened constants."""
    graph = Graph()
    b = Builder(graph)
    wide: dict[Value, Value] = {}

    def counterpart(value: Value) -> Value:
        if value not in wide:
            data = value.data
            if data is not None and data.dtype in _HALF_TYPES:
                if (key := memory_key(data)) not in copies:
                    copies[key] = data.float()
                data = copies[key]
            wide[value] = Value(_wide_type(value.type), data=data, name=value.name)
        return wide[value]

    graph.inputs = list(map(counterpart, source.inputs))
    graph.states = {counterpart(x): state for x, state in source.states.items()}
    for node in source:
        b.inherit(node)
        results = _in_float32(b, node, list(map(counterpart, node.inputs)), copies)
        wide.update(zip(node.outputs, results, strict=True))
    updates = {counterpart(x): counterpart(y) for x, y in source.updates.items()}
    graph.set_results(map(counterpart, source.outputs), updates)
    graph.erase_unused()
    return graph


def _wide_port(port: Port) -> Port:
    if not port.type or port.type.dtype not in _HALF_TYPES:
        return port
    return replace(port, type=_wide_type(port.type), model_dtype=port.type.dtype)


def _in_float32(
    b: Builder, node: Node, operands: list[Value], copies: dict[MemoryKey, torch.Tensor]
) -> list[Value]:
    """Add a node's counterpart on widened operands, and return its widened results."""
    if node.op is ops.cast:
        return [b.cast(operands[0], _wide(node.output.dtype))]
    attrs: dict[str, Any] = dict(vars(node.attrs))
    types = [y.type for y in node.outputs]
    if _needs_own_types(node):
        operands = [b.cast(new, old.dtype) for new, old in zip(operands, node.inputs, strict=True)]
    else:
        types = list(map(_wide_type, types))
        attrs |= {"types": types} if node.op is ops.aten else {}
        attrs |= {key: _widened(x, copies) for key, x in attrs.items() if isinstance(x, Graph)}
    copy = Node(node.op, operands, Attrs(attrs), types, node.origin, node.precision)
    b.graph.insert(copy, b.before)
    return [b.cast(y, _wide(y.dtype)) for y in copy.outputs]


def _needs_own_types(node: Node) -> bool:
    """Return whether a node must keep its 16-bit operands: a plugin's, or one that reads bits."""
    if node.op is not ops.aten:
        return node.op is not getattr(ops, node.op.name, None)
    overload = node.attrs.overload
    names_a_type = any(argument in _HALF_TYPES for _, argument in node.attrs.arguments)
    return overload.namespace != "aten" or names_a_type or aten_name(overload) in _FORMAT_DEPENDENT


def restore_half_types(compilation: Compilation) -> None:
    """Give a widened model its own types at its boundary.

    This comes after all rewrites, which would otherwise move work to the 16-bit side of a cast.
    """
    module = compilation.module
    if not module.widened_from:
        return
    for method in module.methods.values():
        _cast_at_boundary(compilation, method)


def _cast_at_boundary(compilation: Compilation, method: Method) -> None:
    """Restore the model's type on each float input and output, if the target can cast it."""

    def restored(port: Port) -> Port:
        is_float = port.model_dtype and port.type and not port.type.quant
        can_cast = port.model_dtype and _can_cast(compilation, port.model_dtype)
        return replace(port.real, model_dtype=None) if is_float and can_cast else port

    def dtypes(ports: list[Port]) -> list[torch.dtype]:
        return [port.type.dtype for port in ports if port.type]

    graph = method.graph
    method.inputs = list(map(restored, method.inputs))
    method.outputs = list(map(restored, method.outputs))
    b, narrow = Builder(graph, next(iter(graph), None), Origin("input")), {}
    for x, dtype in zip(graph.inputs, dtypes(method.inputs), strict=True):
        if x.dtype != dtype:
            narrow[x] = Value(replace(x.type, dtype=dtype), name=x.name)
            graph.replace_uses(x, b.cast(narrow[x], x.dtype))
    graph.inputs = [narrow.get(x, x) for x in graph.inputs]
    b = Builder(graph, origin=Origin("output"))
    graph.set_results(
        list(map(b.cast, graph.outputs, dtypes(method.outputs))),
        {narrow.get(x, x): b.cast(y, narrow.get(x, y).dtype) for x, y in graph.updates.items()},
    )
    graph.erase_unused()
