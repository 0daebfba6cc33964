"""Recurrent layers over [steps, batch, features], each with one layer and one direction.

Gates are stacked in PyTorch's order. Each operator gives the hidden state of every step. The last
of those is the final hidden state, or the first if the layer runs in reverse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import operator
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
