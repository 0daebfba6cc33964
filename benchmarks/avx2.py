"""Float32 models beside other runtimes, with every runtime held to its AVX2 kernels."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks import races, rivals
from benchmarks.builds import build
from benchmarks.flows import FOR_AVX2
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_least
from models.zoo import ZOO

PAGE_MODELS = [name for name in ZOO if name in rivals.TARGETS]
_AVX2 = "avx2"
_OURS = (races.DEFAULT, _AVX2, races.TUNED)
_MASK_SOURCE = Path(__file__).with_name("without_avx512.c")


def run(settings: Settings) -> Results:
    if not (names := races.stateless(settings.models)):
        return Results([])
    # Another suite's tuned files were timed with other kernels.
    settings = replace(settings, folder=settings.folder / _AVX2)
    settings.folder.mkdir(exist_ok=True)
    files = races.build_files(names, settings)
    for name in names:
        files[name][_AVX2] = build(FOR_AVX2, name, settings.folder).path
    with _only_avx2(settings.folder):
        timed = races.run_races(files, settings)
    over_onnx = [races.mean_speed_up(timed.values(), x, [races.ONNX_RUNTIME]) for x in _OURS]
    targets = [
        at_least(f"{ours}, over {races.ONNX_RUNTIME}: mean", mean, 1)
        for ours, mean in zip(_OURS, over_onnx, strict=True)
    ]
    default, for_avx2, tuned = (races.mean_speed_up(timed.values(), ours) for ours in _OURS)
    headline = (
        f"With AVX2 alone, the geometric mean of {len(names)} float32 models over the fastest of "
        f'those peers is {default:.2f} by default, {for_avx2:.2f} with `tune_for="avx2"`, and '
        f'{tuned:.2f} with `tune_for="host"`.'
    )
    title = "Speed-ups on 1 thread with AVX2 alone (default / for AVX2 / tuned for this machine)"
    return Results([Table(title, races.speed_up_rows(timed, _OURS))], targets, headline)


@contextmanager
def _only_avx2(folder: Path) -> Iterator[None]:
    """Hide the processor's newer vector extensions from the processes that start meanwhile."""
    environment = {}
    if _widest_extension() != "AVX2":
        library = folder / _MASK_SOURCE.with_suffix(".so").name
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", _MASK_SOURCE, "-o", library], check=True)
        environment["LD_PRELOAD"] = str(library)
    with mock.patch.dict(os.environ, environment):
        if (widest := in_fresh_process(_widest_extension)) != "AVX2":
            raise RuntimeError(f"This suite times AVX2 kernels, but its processes use {widest}.")
        yield


def _widest_extension() -> str:
    return torch.backends.cpu.get_cpu_capability()
