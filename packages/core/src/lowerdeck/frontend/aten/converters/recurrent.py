"""Stacks of recurrent layers, split into one node for each layer and direction."""

from collections.abc import Callable, Sequence
from typing import Any

from lowerdeck.frontend.aten.registry import CallBuilder, converts
from lowerdeck.frontend.symbolic.data_sizes import require_not_empty
from lowerdeck.ir import Op, Value, ops

# Builds one layer from its input, initial state, parameters and direction, and returns its results.
Layer = Callable[[Value, Sequence[Value], Sequence[Value], bool], Sequence[Value]]


def _stack(
    b: CallBuilder,
    layer: Layer,
    x: Value,
    initial: Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Sequence[Value]:
    """Apply `layer` for each depth and direction. Return the output and the final states."""
    directions = (False, True) if bidirectional else (False,)
    per_layer = len(parameters) // (depth * len(directions))
    x = b.swap_axes(x, 0, 1) if batch_first else x
    require_not_empty(b, x.shape[0], "A recurrent layer needs at least one step")
    finals: list[Sequence[Value]] = []
    for _ in range(depth):
        histories = []
        for reverse in directions:
            index = len(finals)
            own = list(parameters[index * per_layer : (index + 1) * per_layer])
            if not has_biases:
                own[2:2] = [b.zero_bias(own[0])] * 2
            history, *others = layer(
                x, [b.select(state, 0, index) for state in initial], own, reverse
            )
            histories.append(history)
            finals.append([b.select(history, 0, 0 if reverse else history.shape[0] - 1), *others])
        x = b.concat(*histories, axis=2)
    return b.swap_axes(x, 0, 1) if batch_first else x, *map(b.stack, zip(*finals, strict=True))


@converts("lstm.input")
def lstm(b: CallBuilder, x: Value, initial: Sequence[Value], *options: Any) -> Sequence[Value]:
    def layer(
        x: Value, state: Sequence[Value], parameters: Sequence[Value], reverse: bool
    ) -> Sequence[Value]:
        input_weight, hidden_weight, input_bias, hidden_bias, *projection = parameters
        bias = b.add(input_bias, hidden_bias)
        operands = [x, *state, input_weight, hidden_weight, bias, *projection]
        return b.emit(ops.lstm, operands, reverse=reverse)

    return _stack(b, layer, x, initial, *options)


def _register_single_state(name: str, op: Op, **attrs: bool) -> None:
    @converts(name)
    def convert(b: CallBuilder, x: Value, initial: Value, *options: Any) -> Sequence[Value]:
        def layer(
            x: Value, state: Sequence[Value], parameters: Sequence[Value], reverse: bool
        ) -> Sequence[Value]:
            return b.emit(op, [x, *state, *parameters], reverse=reverse, **attrs)

        return _stack(b, layer, x, [initial], *options)


_register_single_state("gru.input", ops.gru)
_register_single_state("rnn_tanh.input", ops.rnn, relu=False)
_register_single_state("rnn_relu.input", ops.rnn, relu=True)
