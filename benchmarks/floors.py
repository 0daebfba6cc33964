"""The least time that a model could take on one core, from rates measured on the same runtime."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.latency import Race
from benchmarks.workloads import Workload
from models import zoo

_WIDTH, _PEAK_ROWS = 256, 1024
PEAK_PRODUCTS = _PEAK_ROWS * _WIDTH * _WIDTH


class Demand(NamedTuple):
    arithmetic: int
    """Of the model as it is written, with no rewrite that saves any."""
    weights: int
    """Those that each call reads, which leaves out embedding tables."""


def demand_of(name: str) -> Demand:
    model, make_inputs = zoo.load(name)
    report = ld.compile(
        model, make_inputs(), "xnnpack", optimize="size", options={"slice_early": False}
    ).report
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    return Demand(
        report.arithmetic, sum(x.numel() for each in layers for x in each.parameters(False))
    )


def peak_race(folder: Path) -> Race:
    """One product whose weights stay in the cache."""
    return _linear_race(_PEAK_ROWS, _WIDTH, folder / "peak")


def streaming_race(weights: int, folder: Path) -> Race:
    """One row against that many weights, from whichever cache or memory holds them."""
    return _linear_race(1, weights // _WIDTH, folder / f"streaming-{weights}")


def _linear_race(rows: int, outputs: int, stem: Path) -> Race:
    layer, x = nn.Linear(_WIDTH, outputs).eval().requires_grad_(False), torch.randn(rows, _WIDTH)
    ld.compile(layer, (x,), "xnnpack").save(stem.with_suffix(".pte"))
    workload = Workload([(x,)], [layer(x)]).save(stem.with_suffix(".workload"))
    return Race([stem.with_suffix(".pte")], workload)
