"""Compiles a zoo model with Lowerdeck or with a peer, and times both in the same way."""

import functools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from benchmarks import architectures
from benchmarks.timing import timed

COMPILE_RATIO_TARGET = 10
"""How many times faster than ExecuTorch every model should compile, for every target."""


@dataclass(frozen=True)
class Flow:
    """A compiler with its settings: one way from an exported model to a file."""

    name: str
    """A part of each file's name. A peer's has its version, so that an upgrade empties a cache."""
    suffix: str
    write: Callable[[ExportedProgram, Path], None]
    warms_up_as: "Flow | None" = None
    """The flow to warm up in place of this one, if this one suits only certain models."""
    edit: Callable[[nn.Module], object] = lambda model: None
    """The changes that a user makes to the model before exporting it."""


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
        _warm_up(flow.warms_up_as or flow)
        record.write_text(json.dumps(_export_and_compile(flow, name, path)))
    return Build(path, **json.loads(record.read_text()))


def _export_and_compile(flow: Flow, name: str, path: Path) -> dict[str, float]:
    model, make_inputs = architectures.load(name)
    flow.edit(model)
    inputs = make_inputs()
    exported, export_seconds = timed(lambda: torch.export.export(model, inputs))
    _, compile_seconds = timed(lambda: flow.write(exported, path))
    return {"export_seconds": export_seconds, "compile_seconds": compile_seconds}


@functools.cache
def _warm_up(flow: Flow) -> None:
    """Compile a toy model, so that the first timed model does not pay for the flow's imports."""
    toy = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval()
    exported = torch.export.export(toy, (torch.ones(1, 2, 4, 4),))
    with tempfile.TemporaryDirectory() as folder:
        flow.write(exported, Path(folder, f"toy{flow.suffix}"))
