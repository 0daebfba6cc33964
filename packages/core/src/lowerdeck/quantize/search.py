"""Finds the fewest layers that need more precision, for `snr_goal` and for the compile's mends.

The layers' noises add up, so layers are ranked by the noise that each alone adds to the outputs.
Bisection then finds how many of the worst are needed. Each of its steps quantizes the model.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lowerdeck.ir import Node
from lowerdeck.quantize.quality.layer_noise import Simulation
from lowerdeck.quantize.trials import Trial

Layer = Sequence[Node]
"""Quantized nodes of a float graph that get more precision together."""

_MOST_RANKED = 96
"""Ranking runs the graph once for each layer, so beyond this many, neighbours share a run."""


@dataclass(frozen=True)
class Outcome:
    """The result of raising the `count` worst layers."""

    count: int
    trial: Trial
    error: float


def worst_first(
    simulation: Simulation,
    call: Sequence[Tensor],
    layer_of: Callable[[Node], Hashable],
    noise: Callable[[Tensor, Tensor], float],
) -> list[Layer]:
    """Return the quantized nodes by layer, first those that add most `noise` to a call's outputs.

    `noise` compares an output with its exact value.
    """
    by_key: dict[Hashable, list[Node]] = {}
    for node in simulation.recipes:
        by_key.setdefault(layer_of(node), []).append(node)
    layers = list(by_key.values())
    size = len(layers) // _MOST_RANKED + 1
    runs = [layers[start : start + size] for start in range(0, len(layers), size)]
    together = [{node for layer in run for node in layer} for run in runs]
    noises = simulation.output_noise(call, together, noise)
    order = sorted(range(len(runs)), key=lambda index: -noises[index])
    return [layer for index in order for layer in runs[index]]


def fewest(raise_worst: Callable[[int], Outcome], enough: Outcome, goal: float) -> Outcome:
    """Return the outcome with the fewest layers raised whose error is at most `goal`.

    `enough` is an outcome that reaches the goal. With no layer raised, it is not reached.
    """
    too_few = 0
    while enough.count - too_few > 1:
        # Few layers are usually at fault, so the count doubles from 1 until it is enough.
        outcome = raise_worst(min(max(2 * too_few, 1), (too_few + enough.count) // 2))
        if outcome.error <= goal:
            enough = outcome
        else:
            too_few = outcome.count
    return enough
