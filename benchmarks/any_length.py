"""What a recurrent layer pays for taking any number of steps, against a file for one length."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.latency import Comparison, time_files
from benchmarks.suite import Results, Settings, Table, at_most
from benchmarks.workloads import Workload

_LAYERS: dict[str, Callable[[], nn.RNNBase]] = {
    "LSTM(6, 12)": functools.partial(nn.LSTM, 6, 12),
    "GRU(16, 32), bidirectional": functools.partial(nn.GRU, 16, 32, bidirectional=True),
    "LSTM(40, 128), 2 layers": functools.partial(nn.LSTM, 40, 128, 2),
}
_LENGTHS = (9, 23, 200)
_RATIO_TARGET = 1.02
"""A step should take no longer than in a file of fixed length, within the noise of the timing."""


def run(settings: Settings) -> Results:
    comparisons = {
        (name, steps): comparison
        for name in _LAYERS
        for steps, comparison in zip(_LENGTHS, _comparisons(name, settings.folder), strict=True)
    }
    timings = time_files(comparisons, 1, settings.seconds / len(_LENGTHS))
    rows, targets = [], []
    for (name, steps), (fixed, flexible) in timings.items():
        ratio = 1 / flexible.speed_up_over(fixed)
        rows.append(
            {
                "Layer": name,
                "Steps": str(steps),
                "Fixed length, µs a step": f"{fixed.best_seconds / steps * 1e6:.2f}",
                "Any length, µs a step": f"{flexible.best_seconds / steps * 1e6:.2f}",
                "Ratio": f"{ratio:.2f}",
            }
        )
        label = f"{name}, {steps} steps: any length over fixed"
        targets.append(at_most(label, ratio, _RATIO_TARGET))
    return Results([Table("Time for each step of a recurrent layer, one thread", rows)], targets)


def _comparisons(name: str, folder: Path) -> Sequence[Comparison]:
    """Return, for each length, a file for that length alone and the one file for all lengths."""
    torch.manual_seed(0)
    layer = _LAYERS[name]().eval().requires_grad_(False)
    calls = [(torch.randn(steps, 1, layer.input_size),) for steps in _LENGTHS]
    flexible, shapes = folder / f"{name}.pte", ({0: Dim("steps", max=max(_LENGTHS))},)
    ld.compile(layer, calls[0], "xnnpack", dynamic_shapes=shapes).save(flexible)
    comparisons = []
    for steps, inputs in zip(_LENGTHS, calls, strict=True):
        fixed = folder / f"{name} for {steps}.pte"
        ld.compile(layer, inputs, "xnnpack").save(fixed)
        workload = Workload([inputs], pytree.tree_leaves(layer(*inputs)))
        saved = workload.save(fixed.with_suffix(".workload"))
        comparisons.append(Comparison([fixed, flexible], saved))
    return comparisons
