"""Runs the calls of a model's methods on its float or quantized graphs, in the IR's interpreter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Node, Port, State, Value, ops, run_graph
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.quantize.calibration.batches import checked_batch, graph_inputs
from lowerdeck.quantize.quality.selected_rows import RowCount, match_rows
from lowerdeck.quantize.selection import is_layer

Call = Sequence[Tensor]
"""The tensors of one call, in the graph's own layout."""

Observer = Callable[[Value, Tensor], None]
"""Sees the stored tensor of each input and each node's result, before anything reads it."""

ByOutput = dict[tuple[str, int], list[Tensor]]
"""For each method and position of an output, a tensor for each call."""


@dataclass
class Results:
    """The real numbers that a series of calls gave."""

    outputs: ByOutput = field(default_factory=dict)
    logits: ByOutput = field(default_factory=dict)
    """For an integer output that one layer decides, such as a top class, that layer's results."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """The state after the last call, by name."""


def to_calls(ports: Sequence[Port], batches: Iterable[Any]) -> list[Call]:
    """Return a method's batches as the inputs of its graph."""
    return [graph_inputs(ports, checked_batch(ports, batch)) for batch in batches]


def replay(
    graphs: Mapping[str, Graph],
    calls: Mapping[str, Sequence[Call]],
    observe: Observer | None = None,
    state: Mapping[State, Tensor] | None = None,
) -> Results:
    """Run each method on its calls in turn. They share one state, by default the initial one."""
    results, held = Results(), dict(state or {})
    for name, graph in graphs.items():
        _replay_method(name, graph, calls.get(name, ()), held, observe, results)
        for value, each in graph.states.items():
            if each in held:
                results.state[each.name] = to_real(value.type, held[each])
    return results


def _replay_method(
    name: str,
    graph: Graph,
    calls: Sequence[Call],
    state: dict[State, Tensor],
    observe: Observer | None,
    results: Results,
) -> None:
    deciders = {
        value: position for position, y in enumerate(graph.outputs) if (value := _deciding_value(y))
    }

    def see(values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if observe:
                observe(value, tensor)
            if value in deciders:
                logits = results.logits.setdefault((name, deciders[value]), [])
                logits.append(to_real(value.type, tensor))

    for call in calls:
        inputs = [to_stored(x.type, t.clone()) for x, t in zip(graph.inputs, call, strict=True)]
        see(graph.inputs, inputs)
        try:
            outputs = run_graph(graph, inputs, state, lambda node, ys: see(node.outputs, ys))
        except (LowerdeckError, IndexError, RuntimeError) as error:
            if isinstance(error, ops.EndlessLoopError) and _is_quantized(graph):
                raise LowerdeckError(
                    f"{error} Limit it with an integer counter, or keep it in float by `precision`."
                ) from None
            # An example need not meet the model's assertions, and a plugin's operator need not
            # run on this host. Neither is a fault of quantization.
            return
        for position, (y, stored) in enumerate(zip(graph.outputs, outputs, strict=True)):
            results.outputs.setdefault((name, position), []).append(to_real(y.type, stored))


def with_shared_rows(
    graphs: Mapping[str, Graph], actual: ByOutput, expected: ByOutput
) -> tuple[ByOutput, ByOutput, dict[tuple[str, int], RowCount]]:
    """Drop from two series of results the selected rows that only one has, and count those."""
    ours, theirs, counts = dict(actual), dict(expected), {}
    for name, graph in graphs.items():
        types = [y.type for y in graph.outputs]
        keys = [(name, position) for position in range(len(types))]
        if not any(type.depends_on_data for type in types):
            continue
        sides = [
            list(zip(*(side.get(key, ()) for key in keys), strict=True)) for side in (ours, theirs)
        ]
        if len(sides[0]) != len(sides[1]):
            continue
        calls = [match_rows(types, *call) for call in zip(*sides, strict=True)]
        for key, shared in zip(keys, zip(*calls, strict=True), strict=False):
            ours[key], theirs[key] = [x.actual for x in shared], [x.expected for x in shared]
            counts[key] = sum((x.rows for x in shared), RowCount())
    return ours, theirs, counts


def _is_quantized(graph: Graph) -> bool:
    return any(x.quant for node in graph.all_nodes() for x in node.inputs)


def head(output: Value) -> list[Node]:
    """Return the last layers before an output and the nodes after those, the last node first."""
    nodes = [output.producer] if output.producer else []
    seen = set(nodes)
    for node in nodes:
        for source in () if is_layer(node) else (x.producer for x in node.inputs):
            if source and source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


def _deciding_value(output: Value) -> Value | None:
    """Return the result of the last linear layer before an integer output, if there is just one."""
    if output.type.real.dtype.is_floating_point:
        return None
    layers = list(filter(is_layer, head(output)))
    return layers[0].output if len(layers) == 1 and layers[0].op is ops.linear else None
