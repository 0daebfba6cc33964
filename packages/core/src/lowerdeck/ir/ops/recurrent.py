"""Recurrent layers over [steps, batch, features], each with one layer and one direction.

Gates are stacked in PyTorch's order. Each operator gives the hidden state of every step. The last
of those is the final hidden state, or the first if the layer runs in reverse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir.graph import Graph, Node
from lowerdeck.ir.interpreter import run_graph
from lowerdeck.ir.op import operator, require
from lowerdeck.ir.types import TensorType

Tensors = Sequence[torch.Tensor]


def _iterate(
    step: Callable[..., Tensors], xs: torch.Tensor, carried: Tensors, reverse: bool
) -> Tensors:
    history = []
    for x in xs.flip(0) if reverse else xs:
        carried = step(x, *carried)
        history.append(carried[0])
    return torch.stack(history[::-1] if reverse else history), *carried[1:]


def _history_type(x: TensorType, hidden: TensorType, *rest: TensorType, **attrs: Any) -> TensorType:
    return hidden.with_shape((x.shape[0], *hidden.shape))


def _lstm_types(
    x: TensorType, hidden: TensorType, cell: TensorType, *rest: TensorType, reverse: bool
) -> Sequence[TensorType]:
    return _history_type(x, hidden), cell


def _gate_steps(gates: int) -> Callable[[Node], int]:
    return lambda node: gates * sum(value.type.max_shape[-1] for value in node.inputs[:2])


@operator(_lstm_types, steps_per_element=_gate_steps(4))
def lstm(
    xs: torch.Tensor,
    hidden: torch.Tensor,
    cell: torch.Tensor,
    input_weight: torch.Tensor,
    hidden_weight: torch.Tensor,
    bias: torch.Tensor,
    projection: torch.Tensor | None = None,
    *,
    reverse: bool,
) -> Tensors:
    """An LSTM layer, with or without a projection. It also gives the final cell state."""

    def step(x: torch.Tensor, h: torch.Tensor, c: torch.Tensor) -> Tensors:
        gates = F.linear(x, input_weight, bias) + F.linear(h, hidden_weight)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
        h = output_gate.sigmoid() * c.tanh()
        return h if projection is None else F.linear(h, projection), c

    return _iterate(step, xs, (hidden, cell), reverse)


@operator(_history_type, steps_per_element=_gate_steps(3))
def gru(
    xs: torch.Tensor, hidden: torch.Tensor, *parameters: torch.Tensor, reverse: bool
) -> Tensors:
    """A GRU layer.

    The parameters are the input weight, the hidden weight, and their two biases.
    """
    return _iterate(lambda x, h: [torch.gru_cell(x, h, *parameters)], xs, (hidden,), reverse)


@operator(_history_type, steps_per_element=_gate_steps(1))
def rnn(
    xs: torch.Tensor, hidden: torch.Tensor, *parameters: torch.Tensor, relu: bool, reverse: bool
) -> Tensors:
    """A plain recurrent layer with tanh or ReLU.

    The parameters are the input weight, the hidden weight, and their two biases.
    """
    cell = torch.rnn_relu_cell if relu else torch.rnn_tanh_cell
    return _iterate(lambda x, h: [cell(x, h, *parameters)], xs, (hidden,), reverse)


def _scan_types(
    xs: TensorType, *carried: TensorType, body: Graph, reverse: bool
) -> Sequence[TensorType]:
    step_types = [xs.with_shape(xs.shape[1:]), *carried]
    require(
        [value.type for value in body.inputs] == step_types,
        "the body's inputs have the wrong types",
    )
    require(
        [value.type for value in body.outputs] == list(carried),
        "the body's outputs have the wrong types",
    )
    return _history_type(xs, carried[0]), *carried[1:]


def _body_steps(node: Node) -> int:
    body: Graph = node.attrs.body
    return sum(inner.arithmetic for inner in body) // max(1, body.outputs[0].type.max_elements)


@operator(_scan_types, steps_per_element=_body_steps)
def scan(xs: torch.Tensor, *carried: torch.Tensor, body: Graph, reverse: bool) -> Tensors:
    """A loop that runs one step graph along the first axis.

    `body` maps one slice of `xs` and the carried values to the next carried values. The results
    are the history of the first carried value, and the final values of the others.
    """
    return _iterate(lambda *operands: run_graph(body, operands), xs, carried, reverse)
