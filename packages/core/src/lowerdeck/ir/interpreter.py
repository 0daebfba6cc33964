"""The reference interpreter: runs a graph on torch's kernels, one node at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Bindings, Expr, Symbol
from lowerdeck.ir.graph import HOLD, Graph, Node, State, Value
from lowerdeck.ir.op import Attrs, Op, Trait
from lowerdeck.ir.types import TensorType

_RECORDS_GRADIENTS = ContextVar("records_gradients", default=False)

Observer = Callable[[Node, list[torch.Tensor]], None]
Evaluator = Callable[[Node, Sequence[torch.Tensor], Bindings], list[torch.Tensor]]


@dataclass(frozen=True)
class _Call:
    """What a nested graph inherits from the call of `run_graph` that it is part of."""

    observe: Observer | None = None
    evaluate: Evaluator | None = None
    bindings: Bindings = field(default_factory=dict)


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextlib.contextmanager
def _within(call: _Call) -> Iterator[None]:
    token = _CALL.set(call)
    try:
        yield
    finally:
        _CALL.reset(token)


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

    attributes = {name: concrete(value) for name, value in vars(attrs).items()}
    if Trait.CONTROL_FLOW in op.traits:
        with _within(replace(_CALL.get() or _Call(), bindings=bindings)):
            return list(op.reference(*operands, **attributes))
    results = op.reference(*operands, **attributes)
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
    observe: Observer | None = None,
    evaluate: Evaluator | None = None,
) -> list[torch.Tensor]:
    """Run the graph once and return its outputs.

    `state` is read and updated; state that it lacks starts from its initial value. Inputs that
    the graph updates are written in place. Quantized tensors are given and returned as they are
    stored.

    `observe` sees each node's results, also in each run of a branch or a loop's body, whose inputs
    it first sees as the results of a stand-in node with that graph as its `body`. `evaluate`
    replaces `run_node`, at any depth.
    """
    call = _Call(observe, evaluate, bind_symbols((value.type for value in graph.inputs), inputs))
    with torch.set_grad_enabled(_RECORDS_GRADIENTS.get()), _within(call):
        return _run_graph(graph, inputs, {} if state is None else state, call)


def size_in_call(size: dims.Dim) -> int:
    """Return the value that a size has in the call that a branch or a loop is part of."""
    return dims.evaluate(size, (_CALL.get() or _Call()).bindings)


def run_nested(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run a branch or a loop's body, with the sizes and the observer of the enclosing call."""
    call = _CALL.get() or _Call()
    if call.observe:
        entry = Node(HOLD, (), Attrs({"body": graph}), ())
        entry.outputs = tuple(graph.inputs)
        call.observe(entry, list(inputs))
    read = _run_nodes(graph, dict(zip(graph.inputs, inputs, strict=True)), call)
    return list(map(read, graph.outputs))


def _run_nodes(
    graph: Graph, live: dict[Value, torch.Tensor], call: _Call
) -> Callable[[Value], torch.Tensor]:
    """Run the nodes on the `live` tensors, and return a function that reads the graph's results."""
    bindings, evaluate = dict(call.bindings), call.evaluate or run_node
    unread = {value: len(value.users) for node in graph for value in node.outputs}

    def read(value: Value) -> torch.Tensor:
        return live[value] if value.data is None else value.data

    for node in graph:
        results = evaluate(node, [read(value) for value in node.inputs], bindings)
        live.update(zip(node.outputs, results, strict=True))
        bind_defined_size(node, results, bindings)
        if call.observe:
            call.observe(node, results)
        for value in unread.keys() & node.inputs:
            unread[value] -= 1
            if not unread[value]:
                del live[value]
    return read


def _run_graph(
    graph: Graph, inputs: Sequence[torch.Tensor], state: dict[State, torch.Tensor], call: _Call
) -> list[torch.Tensor]:
    given = dict(zip(graph.inputs, inputs, strict=True))
    live = given | {
        value: state[held] if held in state else to_stored(value.type, held.initial)
        for value, held in graph.states.items()
    }
    read = _run_nodes(graph, live, call)

    # Results may be views of an input that is about to be written.
    outputs = [read(value).clone() for value in graph.outputs]
    updates = {target: read(value).clone() for target, value in graph.updates.items()}
    for target, tensor in updates.items():
        if target in graph.states:
            state[graph.states[target]] = tensor
        else:
            given[target].copy_(tensor)
    return outputs
