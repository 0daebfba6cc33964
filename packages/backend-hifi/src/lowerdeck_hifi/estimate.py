"""Counts a model's multiply-accumulates, and bounds its cycles from below by a core's peak rate."""

from typing import NamedTuple

from lowerdeck.backend import Estimate, LayerEstimate
from lowerdeck.c_folder import Plan
from lowerdeck_hifi.kernels import is_in_nnlib


class _Rates(NamedTuple):
    """A core's multiply-accumulates per cycle, with the neural-network and FPU options."""

    integer: int
    float: int


PEAK_RATES = {"hifi4": _Rates(integer=8, float=4), "hifi5": _Rates(integer=32, float=8)}


def estimate(plan: Plan, target: str) -> Estimate:
    rates, layers, in_nnlib = PEAK_RATES[target], [], 0
    for call, steps in plan.calls_with_steps:
        rate = rates.float if call.pointers[0].dtype.is_floating_point else rates.integer
        macs = call.macs * steps
        layers.append(LayerEstimate(call.origin, [call.function], -(-macs // rate), macs))
        in_nnlib += macs if is_in_nnlib(call.function) else 0
    return Estimate(
        "A lower bound, not a latency: it counts only multiply-accumulates, at the core's peak of "
        f"{rates.integer} integer or {rates.float} float ones per cycle.",
        sum(layer.cycles for layer in layers),
        {"macs": sum(layer.macs for layer in layers), "nnlib_macs": in_nnlib},
        layers,
    )
