"""Compiles a zoo model under the clock, for us and for a peer alike."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from benchmarks.timing import cpu_seconds
from models import zoo


@dataclass(frozen=True)
class Flow:
    """One way from an exported model to a file."""

    name: str
    """Names the files. A cached flow puts its version here, so that an upgrade builds anew."""
    suffix: str
    write: Callable[[ExportedProgram, Path], None]
    warms_up_as: "Flow | None" = None
    """Stands in during the warm-up, for a flow that holds one model's calibration data."""
    edit: Callable[[nn.Module], object] = lambda model: None
    """What a user does to the model by hand, before exporting it."""


@dataclass(frozen=True)
class Build:
    path: Path
    export_seconds: float
    compile_seconds: float


def build(flow: Flow, name: str, folder: Path) -> Build:
    """Export and compile a model into the folder, unless the folder already has that build."""
    path = folder / f"{name}.{flow.name}{flow.suffix}"
    record = path.with_suffix(".json")
    if not (path.exists() and record.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        _warm_up(flow.warms_up_as or flow, folder)
        record.write_text(json.dumps(_export_and_compile(flow, name, path)))
    return Build(path, **json.loads(record.read_text()))


def _export_and_compile(flow: Flow, name: str, path: Path) -> dict[str, float]:
    model, make_inputs = zoo.load(name)
    flow.edit(model)
    inputs = make_inputs()
    exported: list[ExportedProgram] = []
    return {
        "export_seconds": cpu_seconds(lambda: exported.append(torch.export.export(model, inputs))),
        "compile_seconds": cpu_seconds(lambda: flow.write(exported[0], path)),
    }


@functools.cache
def _warm_up(flow: Flow, folder: Path) -> None:
    """Compile a toy model, so that the first real one does not pay for the compiler's imports."""
    toy = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval()
    path = folder / f"warm-up{flow.suffix}"
    flow.write(torch.export.export(toy, (torch.ones(1, 2, 4, 4),)), path)
    path.unlink()
