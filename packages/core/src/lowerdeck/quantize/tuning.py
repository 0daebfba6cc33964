"""Finds the fewest layers that need more precision, for the outputs to reach `snr_goal`.

The layers' noises add up, so layers are ranked by the noise that each alone adds to the outputs.
Bisection then finds how many of the worst need more precision. Each step quantizes the model
and interprets the result.
"""

import bisect
import functools
import glob
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Target
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Node, State, run_graph
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.quantize.calibration.batches import batches_by_method, checked_batch, graph_inputs
from lowerdeck.quantize.layer_schemes import call_key
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.quality.layer_noise import Simulation, signal_to_noise
from lowerdeck.quantize.self_check.checking import Trial

Attempt = Callable[[Quantize], Trial]
"""Compiles with these options, as far as the quantized graph."""

_MORE_PRECISE_SCHEME = {"int8": "int16x8", "uint8": "int16x8", "dynamic-int4": "dynamic-int8"}
_MOST_BATCHES = 8


def reach_goal(
    options: Quantize, target: Target, examples: Any, attempt: Attempt
) -> tuple[Quantize, float]:
    """Return options whose `precision` reaches `snr_goal`, and the decibels that they reach."""
    goal, plain = options.snr_goal, replace(options, snr_goal=None)
    assert goal is not None
    calibration = batches_by_method(options.calibration, ["forward"]).get("forward")
    first = attempt(plain)
    simulation = first.simulations["forward"]
    if not calibration and examples is None:
        raise LowerdeckError("`snr_goal` needs inputs to measure on: give `calibration`.")
    batches = list(calibration or [examples])[:_MOST_BATCHES]
    calls = [graph_inputs(simulation.ports, checked_batch(simulation.ports, b)) for b in batches]
    exact = _outputs(simulation.graph, calls)

    def measure(trial: Trial) -> float:
        pairs = zip(_outputs(trial.methods["forward"].graph, calls), exact, strict=True)
        return min((signal_to_noise(*pair) for pair in pairs), default=math.inf)

    if (best := measure(first)) >= goal:
        return plain, best
    keys = _worst_first(simulation, calls[0])
    keys = [key for key in keys if key not in options.precision]

    def raised(scheme: str, count: int) -> Quantize:
        return replace(plain, precision={**dict.fromkeys(keys[:count], scheme), **plain.precision})

    @functools.cache
    def decibels(scheme: str, count: int) -> float:
        return measure(attempt(raised(scheme, count)))

    finer = [
        each.name
        for each in target.schemes
        if each.name == _MORE_PRECISE_SCHEME.get(options.scheme)
    ]
    for scheme in (*finer, "float"):
        if (reached := decibels(scheme, len(keys))) >= goal:
            measure_count = functools.partial(decibels, scheme)
            count = bisect.bisect_left(range(len(keys)), goal, lo=1, key=measure_count)
            return raised(scheme, count), decibels(scheme, count)
        best = max(best, reached)
    raise LowerdeckError(
        f"No choice of layers gives {goal:g} dB: with all of them raised it is {best:.1f} dB. "
        'Lower `snr_goal`, or if the inputs and outputs are integers, try `io="float"`.'
    )


def _outputs(graph: Graph, calls: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Run a graph on each call, and return each float output, joined over all the calls."""
    state: dict[State, torch.Tensor] = {}
    columns: list[list[torch.Tensor]] = [[] for _ in graph.outputs]
    for call in calls:
        inputs = [
            to_stored(x.type, given.clone()) for x, given in zip(graph.inputs, call, strict=True)
        ]
        for column, y, result in zip(
            columns, graph.outputs, run_graph(graph, inputs, state), strict=True
        ):
            column.append(to_real(y.type, result).flatten())
    return [joined for joined in map(torch.cat, columns) if joined.is_floating_point()]


def _squared_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    is_float = expected.dtype == torch.float32
    return 10 ** (-signal_to_noise(actual, expected) / 10) if is_float else 0.0


def _worst_first(simulation: Simulation, call: Sequence[torch.Tensor]) -> list[str]:
    """Return a key of `precision` for each layer, the noisiest first.

    The key is the module's path if the module holds nothing else, or else `module:operator`.
    """
    layers: dict[str, set[Node]] = {}
    for node in simulation.recipes:
        layers.setdefault(call_key(node), set()).add(node)
    found = simulation.output_noise(call, list(layers.values()), _squared_error)
    noises = dict(zip(layers, found, strict=True))
    names = {call_key(node) for node in simulation.graph}

    def key(name: str) -> str:
        path = name.rpartition(":")[0]
        is_alone = sum(each.startswith((f"{path}:", f"{path}.")) for each in names) == 1
        return glob.escape(path if path and is_alone else name)

    return [key(name) for name in sorted(layers, key=lambda name: -noises[name])]
