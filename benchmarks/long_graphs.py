"""How the compile time for Ethos-U grows with the steps of an unrolled recurrent layer."""

import functools
from collections.abc import Sequence

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table, at_most
from benchmarks.timing import timed

_Case = tuple[type[nn.LSTM | nn.GRU], str]

_CASES: list[_Case] = [
    (nn.LSTM, "ethos-u85-256"),
    (nn.LSTM, "ethos-u55-128"),
    (nn.LSTM, "ethos-u65-256"),
    (nn.GRU, "ethos-u85-256"),
]
_GROWTH_TARGET = 1.5
"""The limit on the time per step of the longest sequence, over that of the shortest."""


def run(settings: Settings, lengths: Sequence[int] = (50, 150, 600)) -> Results:
    times = in_parallel(functools.partial(_compile_seconds, lengths), _CASES, "Unrolling")
    rows, targets = [], []
    for (layer, target), seconds in times.items():
        label = f"{layer.__name__}(16, 32) on {target}"
        cells = {f"{steps} steps, s": f"{seconds[steps]:.1f}" for steps in lengths}
        rows.append({"Layer": label, **cells})
        per_step = [seconds[steps] / steps for steps in lengths]
        growth = per_step[-1] / per_step[0]
        targets.append(at_most(f"{label}: growth of the time per step", growth, _GROWTH_TARGET))
    return Results([Table("Compile time of an unrolled recurrent layer in int8", rows)], targets)


def _compile_seconds(lengths: Sequence[int], case: _Case) -> dict[int, float]:
    """Return the compile time, Vela's included, for each length of sequence."""
    layer, target = case
    torch.manual_seed(0)
    model = layer(16, 32).eval()

    def seconds(steps: int) -> float:
        inputs = (torch.randn(steps, 1, 16),)
        program, quantize = torch.export.export(model, inputs), ld.Quantize("int8", [inputs])
        return timed(lambda: ld.compile(program, target=target, quantize=quantize))[1]

    seconds(2)  # The first compile also starts Vela.
    return {steps: seconds(steps) for steps in lengths}
