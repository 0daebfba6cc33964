"""Turns `snr_goal` into the `precision` that reaches it with the fewest layers raised."""

import functools
import glob
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.quantize.calibration.batches import batches_by_method
from lowerdeck.quantize.layer_schemes import call_key
from lowerdeck.quantize.quality.layer_noise import Simulation, signal_to_noise
from lowerdeck.quantize.quality.replay import Call, replay, to_calls, with_shared_rows
from lowerdeck.quantize.search import Outcome, fewest, worst_first
from lowerdeck.quantize.trials import Attempt, Plan, Trial

_MOST_BATCHES = 8


def reach_goal(first: Trial, attempt: Attempt) -> tuple[Trial, float]:
    """Return a trial that reaches the `snr_goal` of the first one, and its decibels."""
    if set(first.simulations) != {"forward"}:
        raise LowerdeckError(
            "`snr_goal` tunes one method. Compile each alone with it, and then all together "
            "with the `precision` that they print."
        )
    options = first.plan.options
    goal, simulation = options.snr_goal, first.simulations["forward"]
    assert goal is not None
    calls = {"forward": _measured_calls(first)}
    exact = replay(first.float_graphs, calls).outputs

    def measure(count: int, trial: Trial) -> Outcome:
        """Return the outcome whose error is the worst output's noise, in decibels."""
        found = replay(trial.quantized_graphs, calls).outputs
        actual, expected, _ = with_shared_rows(first.float_graphs, found, exact)
        ratios = [
            signal_to_noise(_joined(ours), _joined(expected[key]))
            for key, ours in actual.items()
            if ours[0].is_floating_point()
        ]
        return Outcome(count, trial, -min(ratios, default=math.inf))

    if (best := -measure(0, first).error) >= goal:
        return first, best
    keys = _worst_keys(simulation, calls["forward"][0])
    keys = [key for key in keys if key not in options.precision]

    def raise_worst(scheme: str, count: int) -> Outcome:
        precision = {**dict.fromkeys(keys[:count], scheme), **options.precision}
        return measure(count, attempt(Plan(replace(options, precision=precision))))

    for scheme in [*(each.name for each in first.quantizer.schemes.finer), "float"]:
        if (with_all := raise_worst(scheme, len(keys))).error <= -goal:
            outcome = fewest(functools.partial(raise_worst, scheme), with_all, -goal)
            return outcome.trial, -outcome.error
        best = max(best, -with_all.error)
    raise LowerdeckError(
        f"No choice of layers gives {goal:g} dB: with all of them raised it is {best:.1f} dB. "
        'Lower `snr_goal`, or if the inputs and outputs are integers, try `io="float"`.'
    )


def _measured_calls(first: Trial) -> list[Call]:
    """Return the first calibration batches as calls, or if there are none, the example."""
    stored = batches_by_method(first.plan.options.calibration, ["forward"])
    batches = list(itertools.islice(stored.get("forward", ()), _MOST_BATCHES))
    if not (batches := batches or list(first.examples.values())):
        raise LowerdeckError("`snr_goal` needs inputs to measure on: give `calibration`.")
    return to_calls(first.simulations["forward"].ports, batches)


def _joined(results: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([y.flatten() for y in results])


def _squared_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    is_float = expected.dtype == torch.float32
    return 10 ** (-signal_to_noise(actual, expected) / 10) if is_float else 0.0


def _worst_keys(simulation: Simulation, call: Call) -> list[str]:
    """Return a key of `precision` for each layer, the noisiest first.

    The key is the module's path if the module holds nothing else, or else `module:operator`.
    """
    names = {call_key(node) for node in simulation.graph.all_nodes()}

    def key(name: str) -> str:
        path = name.rpartition(":")[0]
        is_alone = sum(each.startswith((f"{path}:", f"{path}.")) for each in names) == 1
        return glob.escape(path if path and is_alone else name)

    return [key(call_key(x[0])) for x in worst_first(simulation, call, call_key, _squared_error)]
