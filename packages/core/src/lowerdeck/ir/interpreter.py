"""The reference interpreter: runs a graph on torch's kernels, one node at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Bindings, Expr, Symbol
from lowerdeck.ir.graph import Graph, Node, State, Value
from lowerdeck.ir.op import Attrs, Op, Trait
from lowerdeck.ir.types import TensorType

_RECORDS_GRADIENTS = ContextVar("records_gradients", default=False)


def bind_symbols(types: Iterable[TensorType], tensors: Iterable[torch.Tensor]) -> dict[Symbol, int]:
    """Return the value of each symbol, read from the first tensor whose shape determines it."""
    bindings: dict[Symbol, int] = {}
    for type, tensor in zip(types, tensors, strict=True):
        for size, actual in zip(type.shape, tensor.shape, strict=False):
            if linear := dims.as_linear(size):
                symbol, scale, offset = linear
                bindings.setdefault(symbol, (actual - offset) // scale)
    return bindings


def bind_defined_size(
    node: Node, results: Sequence[torch.Tensor], bindings: dict[Symbol, int]
) -> None:
    """Add to `bindings` the size that a node has taken from data, if it is a `define_size`."""
    if node.op.qualified_name == "define_size":
        bindings[node.attrs.symbol] = int(results[0])


def apply(
    op: Op, operands: Sequence[torch.Tensor], attrs: Attrs, bindings: Bindings
) -> list[torch.Tensor]:
    """Compute an operator's results by its reference semantics."""

    def concrete(attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple(map(concrete, attribute))
        return dims.evaluate(attribute, bindings) if isinstance(attribute, Expr) else attribute

    results = op.reference(
        *operands, **{name: concrete(value) for name, value in vars(attrs).items()}
    )
    return [results] if isinstance(results, torch.Tensor) else list(results)


def apply_typed(
    op: Op,
    operands: Sequence[torch.Tensor],
    attrs: Attrs,
    bindings: Bindings,
    operand_types: Iterable[TensorType],
    result_types: Iterable[TensorType],
) -> list[torch.Tensor]:
    """Compute an operator's results, dequantizing its operands first and quantizing after."""
    if Trait.STORED in op.traits:
        return apply(op, operands, attrs, bindings)
    results = apply(op, list(map(to_real, operand_types, operands)), attrs, bindings)
    return list(map(to_stored, result_types, results))


def run_node(
    node: Node, operands: Sequence[torch.Tensor], bindings: Bindings | None = None
) -> list[torch.Tensor]:
    """Compute a node's results. Quantized tensors are passed as their stored integers."""
    operand_types, result_types = ([x.type for x in side] for side in (node.inputs, node.outputs))
    return apply_typed(node.op, operands, node.attrs, bindings or {}, operand_types, result_types)


def to_real(type: TensorType, stored: torch.Tensor) -> torch.Tensor:
    return type.quant.dequantize(stored) if type.quant else stored


def to_stored(type: TensorType, real: torch.Tensor) -> torch.Tensor:
    return type.quant.quantize(real) if type.quant else real


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Let autograd record what `run_graph` computes, in the bodies of nodes too."""
    token = _RECORDS_GRADIENTS.set(True)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        _RECORDS_GRADIENTS.reset(token)


def run_graph(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: dict[State, torch.Tensor] | None = None,
    observe: Callable[[Node, list[torch.Tensor]], None] | None = None,
) -> list[torch.Tensor]:
    """Run the graph once and return its outputs.

    `state` is read and updated; state that it lacks starts from its initial value. Inputs that
    the graph updates are written in place. `observe` sees each node's results. Quantized
    tensors are given and returned as they are stored.
    """
    with torch.set_grad_enabled(_RECORDS_GRADIENTS.get()):
        return _run_graph(graph, inputs, {} if state is None else state, observe)


def _run_graph(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: dict[State, torch.Tensor],
    observe: Callable[[Node, list[torch.Tensor]], None] | None,
) -> list[torch.Tensor]:
    bindings = bind_symbols((value.type for value in graph.inputs), inputs)
    given = dict(zip(graph.inputs, inputs, strict=True))
    live = given | {
        value: state[held] if held in state else to_stored(value.type, held.initial)
        for value, held in graph.states.items()
    }
    unread = {value: len(value.users) for node in graph for value in node.outputs}

    def read(value: Value) -> torch.Tensor:
        return live[value] if value.data is None else value.data

    for node in graph:
        results = run_node(node, [read(value) for value in node.inputs], bindings)
        live.update(zip(node.outputs, results, strict=True))
        bind_defined_size(node, results, bindings)
        if observe:
            observe(node, results)
        for value in unread.keys() & node.inputs:
            unread[value] -= 1
            if not unread[value]:
                del live[value]

    # Results may be views of an input that is about to be written.
    outputs = [read(value).clone() for value in graph.outputs]
    updates = {target: read(value).clone() for target, value in graph.updates.items()}
    for target, tensor in updates.items():
        if target in graph.states:
            state[graph.states[target]] = tensor
        else:
            given[target].copy_(tensor)
    return outputs
