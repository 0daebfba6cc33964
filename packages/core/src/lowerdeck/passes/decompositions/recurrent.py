"""Decompositions of recurrent layers into one product over all inputs, and a repeated step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowerdeck import limits
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Builder, Graph, Node, Value, close, ops
from lowerdeck.passes.rewriting import Replacement, rewrite

_LAYERS = (ops.lstm, ops.gru, ops.rnn)

# Computes the next state from one step's projected input, the carried state and the weights.
Step = Callable[[Builder, Value, Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass
class _Recurrence:
    projected: Value
    carried: Sequence[Value]
    weights: Sequence[Value]
    step: Step


def _gates(b: Builder, stacked: Value, count: int) -> list[Value]:
    width = stacked.shape[1] // count
    return [b.narrow(stacked, 1, index * width, width) for index in range(count)]


def _lstm_step(
    b: Builder, x: Value, carried: Sequence[Value], weights: Sequence[Value]
) -> Sequence[Value]:
    (hidden, cell), (hidden_weight, *projection) = carried, weights
    stacked = b.add(x, b.linear(hidden, hidden_weight))
    input_gate, forget_gate, candidate, output_gate = _gates(b, stacked, 4)
    kept = b.mul(b.sigmoid(forget_gate), cell)
    cell = b.add(kept, b.mul(b.sigmoid(input_gate), b.tanh(candidate)))
    hidden = b.mul(b.sigmoid(output_gate), b.tanh(cell))
    return b.linear(hidden, *projection) if projection else hidden, cell


def _gru_step(
    b: Builder, x: Value, carried: Sequence[Value], weights: Sequence[Value]
) -> Sequence[Value]:
    (hidden,) = carried
    from_input, from_hidden = _gates(b, x, 3), _gates(b, b.linear(hidden, *weights), 3)
    reset, update = (b.sigmoid(b.add(from_input[gate], from_hidden[gate])) for gate in (0, 1))
    candidate = b.tanh(b.add(from_input[2], b.mul(reset, from_hidden[2])))
    return [b.add(candidate, b.mul(update, b.sub(hidden, candidate)))]


def _recurrence(b: Builder, node: Node) -> _Recurrence:
    if node.op is ops.lstm:
        xs, hidden, cell, input_weight, hidden_weight, bias, *projection = node.inputs
        projected = b.linear(xs, input_weight, bias)
        return _Recurrence(projected, [hidden, cell], [hidden_weight, *projection], _lstm_step)

    def rnn_step(
        b: Builder, x: Value, carried: Sequence[Value], weights: Sequence[Value]
    ) -> Sequence[Value]:
        total = b.add(x, b.linear(carried[0], *weights))
        return [b.clamp(total, low=0.0) if node.attrs.relu else b.tanh(total)]

    xs, hidden, input_weight, hidden_weight, input_bias, hidden_bias = node.inputs
    step = _gru_step if node.op is ops.gru else rnn_step
    return _Recurrence(
        b.linear(xs, input_weight, input_bias), [hidden], [hidden_weight, hidden_bias], step
    )


def _refuse_too_many_steps(layers: Sequence[Node], limit: int) -> None:
    if (steps := sum(layer.inputs[0].type.max_shape[0] for layer in layers)) > limit:
        raise UnsupportedError(
            f"The recurrent layers take {steps:,} steps, and on this target the limit is "
            f"{limit:,}.\n  {layers[0].origin}\n  Compile a shorter chunk, with the hidden state "
            "as inputs and outputs or in a buffer, and call it repeatedly."
        )


@rewrite(*_LAYERS)
def recurrence_by_scan(b: Builder, node: Node) -> Replacement:
    """Decompose a recurrent layer into one `linear` over all steps, and a `scan` that keeps one
    copy of the hidden weights.
    """
    if node.inputs[0].shape[0] == 1:
        return None
    _refuse_too_many_steps([node], limits.LOOP_STEPS)
    parts = _recurrence(b, node)
    x = Value(parts.projected.type.with_shape(parts.projected.shape[1:]))
    carried = [Value(value.type) for value in parts.carried]
    body = Graph([*carried, x])
    in_body = Builder(body)
    in_body.inherit(node, as_part=True)
    following = parts.step(in_body, x, carried, parts.weights)
    body.set_results([*following, following[0]])
    _, *finals, history = b.emit(
        ops.scan,
        [*parts.carried, parts.projected, *close(body)],
        body=body,
        carried=len(carried),
        sequences=1,
        reverse=node.attrs.reverse,
    )
    return history, *finals


@rewrite(*_LAYERS)
def recurrence_by_unrolling(b: Builder, node: Node) -> Replacement:
    """Decompose a recurrent layer into one `linear` over all steps, and the unrolled steps."""
    steps = node.inputs[0].shape[0]
    if not isinstance(steps, int):
        return None
    _refuse_too_many_steps([each for each in b.graph if each.op in _LAYERS], limits.UNROLLED_STEPS)
    parts = _recurrence(b, node)
    carried, history = parts.carried, {}
    for index in reversed(range(steps)) if node.attrs.reverse else range(steps):
        carried = parts.step(b, b.select(parts.projected, 0, index), carried, parts.weights)
        history[index] = carried[0]
    return b.stack(history[index] for index in range(steps)), *carried[1:]
