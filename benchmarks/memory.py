"""How much memory compiling and saving a large model takes, beyond what export left in use."""

import gc
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from benchmarks.flows import LOWERDECK
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Settings, Table, at_most, megabytes, with_progress
from models import zoo

_LARGE_MODEL_BYTES = 50_000_000
_GROWTH_TARGET = 1.5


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
