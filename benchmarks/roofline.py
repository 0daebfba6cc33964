"""A lower bound on a model's latency on one core, from rates measured on the same runtime."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import lowerdeck as ld
from benchmarks import architectures
from benchmarks.latency import Comparison
from benchmarks.workloads import Workload

_WIDTH, _PEAK_ROWS = 256, 1024
PEAK_MULTIPLY_ACCUMULATES = _PEAK_ROWS * _WIDTH * _WIDTH


class Demand(NamedTuple):
    multiply_accumulates: int
    """The arithmetic of the model as it is written, before any rewrite that saves some."""
    weights: int
    """The number of weights that each call reads. Embedding tables do not count."""


def demand_of(name: str) -> Demand:
    model, make_inputs = architectures.load(name)
    report = ld.compile(
        model, make_inputs(), "xnnpack", optimize="size", options={"slice_early": False}
    ).report
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    return Demand(
        report.arithmetic, sum(x.numel() for each in layers for x in each.parameters(False))
    )


def peak_layer(folder: Path) -> Comparison:
    """Compile a linear layer whose weights stay in the cache, so that it runs at the peak rate."""
    return _linear_layer(_PEAK_ROWS, _WIDTH, folder / "peak")


def weight_reading_layer(weights: int, stem: Path) -> Comparison:
    """Compile a linear layer on one row, whose time is that of reading this many weights."""
    return _linear_layer(1, weights // _WIDTH, stem)


def _linear_layer(rows: int, outputs: int, stem: Path) -> Comparison:
    layer, x = nn.Linear(_WIDTH, outputs).eval().requires_grad_(False), torch.randn(rows, _WIDTH)
    ld.compile(layer, (x,), "xnnpack").save(stem.with_suffix(".pte"))
    workload = Workload([(x,)], [layer(x)]).save(stem.with_suffix(".workload"))
    return Comparison([stem.with_suffix(".pte")], workload)
