"""How much memory it takes to compile a large model, and to run one with large activations."""

import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.builds import build
from benchmarks.flows import EXECUTORCH, LOWERDECK
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Settings, Table, at_most, megabytes, with_progress
from models import zoo

_LARGE_MODEL_BYTES = 50_000_000
_GROWTH_TARGET = 1.5
_RESIDENT_TARGETS = {"whisper_encoder": 0.333}


def run(settings: Settings) -> Iterator[Table]:
    if sys.platform != "linux":
        click.echo("Peak memory is measured on Linux only.", err=True)
        return
    rows = []
    for name in with_progress(settings.models, "Peak memory"):
        weights = sum(parameter.nbytes for parameter in zoo.load(name)[0].parameters())
        if weights > _LARGE_MODEL_BYTES:
            growth = in_fresh_process(_peak_growth, name, settings.folder / "large.pte")
            rows.append(
                {
                    "Model": name,
                    "Weights, MB": megabytes(weights),
                    "Peak growth, MB": megabytes(growth),
                    "Ratio": f"{growth / weights:.2f}",
                    "Target": at_most(growth / weights, _GROWTH_TARGET),
                }
            )
    if rows:
        yield Table("Peak memory after export", rows)
    if names := [name for name in settings.models if name in _RESIDENT_TARGETS]:
        yield Table("Resident memory to load and run", [_resident_row(n, settings) for n in names])


def _resident_row(name: str, settings: Settings) -> dict[str, str]:
    inputs, cache = zoo.load(name)[1](), settings.peer_cache or settings.folder
    ours, peer = (
        in_fresh_process(_running_growth, each.path, [x.numpy() for x in inputs])
        for each in (build(LOWERDECK, name, settings.folder), build(EXECUTORCH, name, cache))
    )
    return {
        "Model": name,
        "Ours, MB": megabytes(ours),
        "ExecuTorch, MB": megabytes(peer),
        "Ratio": f"{ours / peer:.2f}",
        "Target": at_most(ours / peer, _RESIDENT_TARGETS[name]),
    }


def _running_growth(path: Path, inputs: list[Any]) -> int:
    from executorch.extension.pybindings import portable_lib

    _reset_peak()
    before = _peak_resident_bytes()
    program = portable_lib._load_program(str(path))
    program.load_method("forward")(list(map(torch.from_numpy, inputs)))
    return _peak_resident_bytes() - before


def _peak_growth(name: str, path: Path) -> int:
    model, make_inputs = zoo.load(name)
    exported = torch.export.export(model, make_inputs())
    gc.collect()
    _reset_peak()
    before = _peak_resident_bytes()
    LOWERDECK.write(exported, path)
    return _peak_resident_bytes() - before


def _reset_peak() -> None:
    """Lower the kernel's high-water mark to what is resident now; see proc(5)."""
    Path("/proc/self/clear_refs").write_text("5")


def _peak_resident_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].removesuffix("kB")) * 1024
