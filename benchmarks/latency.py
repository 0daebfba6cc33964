"""Times `.pte` files against each other on the stock ExecuTorch runtime."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import in_fresh_process
from benchmarks.suite import with_progress
from benchmarks.timing import time_interleaved
from benchmarks.workloads import Workload
from lowerdeck.verification import relative_error


@dataclass(frozen=True)
class Race:
    """Files of one model, and the saved `Workload` to run them on."""

    files: Sequence[Path]
    workload: Path


@dataclass(frozen=True)
class Result:
    best_seconds: float
    median_seconds: float
    error: float
    """Relative L2 against eager PyTorch, the worst of the outputs."""


def run_races(races: Mapping[str, Race], threads: int, seconds: float) -> dict[str, list[Result]]:
    """For each race, one result a file."""
    # A process has one thread pool, which cannot safely change once a model is loaded.
    return in_fresh_process(_run_races, races, threads, seconds)


def _run_races(races: Mapping[str, Race], threads: int, seconds: float) -> dict[str, list[Result]]:
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    names = with_progress(list(races), f"Timing, threads: {threads}")
    return {name: _run_race(races[name], seconds) for name in names}


def _run_race(race: Race, seconds: float) -> list[Result]:
    from executorch.extension.pybindings import portable_lib

    calls, expected = Workload.load(race.workload)
    programs = [portable_lib._load_program(str(path)) for path in race.files]
    methods = [program.load_method("forward") for program in programs]
    errors = []
    for method in methods:
        outputs = [method(list(inputs)) for inputs in calls][-1]
        # ExecuTorch's own files return their updated state ahead of the model's outputs.
        errors.append(max(map(relative_error, outputs[-len(expected) :], expected)))
    samples = time_interleaved([functools.partial(m, list(calls[-1])) for m in methods], seconds)
    return [
        Result(min(times), statistics.median(times), error)
        for times, error in zip(samples, errors, strict=True)
    ]
