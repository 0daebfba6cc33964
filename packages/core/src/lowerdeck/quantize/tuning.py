"""Finds the fewest layers to raise in precision, for a goal of signal to noise.

Noises add, so layers are ranked by what each alone does to the outputs. How many of the worst it
takes is then found by bisection, each step really quantizing the model and interpreting it.
"""

import bisect
import functools
import glob
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Target
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Method, Node, State, run_graph
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.quantize.calibration import checked_batch, graph_inputs
from lowerdeck.quantize.layer_noise import Simulation, signal_to_noise
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.precision import own_name

Attempt = Callable[[Quantize], tuple[Method, Simulation]]
"""Compiles as far as the quantized graph."""

_WIDER = {"int8": "int16x8", "uint8": "int16x8", "dynamic-int4": "dynamic-int8"}
_MOST_BATCHES = 8


def reach_goal(
    options: Quantize, target: Target, examples: Any, attempt: Attempt
) -> tuple[Quantize, float]:
    """Options with no goal but the exceptions that reach it, and the decibels that they give."""
    goal, calibration = options.snr_goal, options.calibration
    assert goal is not None
    # Each attempt reads the batches again. What is no list of them fails in the first.
    if isinstance(calibration, Iterable) and not isinstance(calibration, torch.Tensor | dict | str):
        calibration = list(calibration)
    plain = replace(options, snr_goal=None, calibration=calibration)
    method, simulation = attempt(plain)
    batches = list(calibration or ())[:_MOST_BATCHES] or [examples] * (examples is not None)
    if not batches:
        raise LowerdeckError("`snr_goal` needs inputs to measure on: give `calibration`.")
    calls = [graph_inputs(simulation.ports, checked_batch(simulation.ports, b)) for b in batches]
    exact = _outputs(simulation.graph, calls)

    def measure(quantized: Method) -> float:
        pairs = zip(_outputs(quantized.graph, calls), exact, strict=True)
        return min((signal_to_noise(*pair) for pair in pairs), default=math.inf)

    if (best := measure(method)) >= goal:
        return plain, best
    keys = _worst_first(simulation, checked_batch(simulation.ports, batches[0]))
    keys = [key for key in keys if key not in options.precision]

    def raised(scheme: str, count: int) -> Quantize:
        return replace(plain, precision={**dict.fromkeys(keys[:count], scheme), **plain.precision})

    @functools.cache
    def decibels(scheme: str, count: int) -> float:
        return measure(attempt(raised(scheme, count))[0])

    wider = [each.name for each in target.schemes if each.name == _WIDER.get(options.scheme)]
    for scheme in (*wider, "float"):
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
    """Each float output, over all the calls."""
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


def _worst_first(simulation: Simulation, inputs: Sequence[Any]) -> list[str]:
    """Keys for `precision`. A module's path stands for it where it has nothing else inside."""
    layers: dict[str, set[Node]] = {}
    for node in simulation.recipes:
        layers.setdefault(own_name(node), set()).add(node)
    noises = dict(zip(layers, simulation.output_noise(inputs, list(layers.values())), strict=True))
    names = {own_name(node) for node in simulation.graph}

    def key(name: str) -> str:
        path = name.rpartition(":")[0]
        is_alone = sum(each.startswith((f"{path}:", f"{path}.")) for each in names) == 1
        return glob.escape(path if path and is_alone else name)

    return [key(name) for name in sorted(layers, key=lambda name: -noises[name])]
