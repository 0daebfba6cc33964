"""Times files against each other: a `.pte` on the stock ExecuTorch runtime, `.onnx` on its own."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import in_fresh_process
from benchmarks.suite import at_least, with_progress
from benchmarks.timing import time_interleaved
from benchmarks.workloads import Workload
from lowerdeck.verification import relative_error

_Binder = Callable[..., Callable[[], Sequence[Any]]]
"""From inputs to a call that does nothing but run the model on them."""


@dataclass(frozen=True)
class Race:
    """Files of one model, and the saved `Workload` to run them on."""

    files: Sequence[Path]
    workload: Path
    prepare: Callable[[], None] | None = None
    """Runs first, in the process that loads the files."""


@dataclass(frozen=True)
class Result:
    seconds: Sequence[float]
    """Of each round, in which every file of the race runs once."""
    error: float
    """Relative L2 against eager PyTorch, the worst of the outputs."""

    @property
    def best_seconds(self) -> float:
        return min(self.seconds)

    def speed_up_over(self, other: "Result") -> float:
        """The median over the rounds. A machine's speed drifts, but little within one round."""
        pairs = zip(self.seconds, other.seconds, strict=True)
        return statistics.median(theirs / ours for ours, theirs in pairs)


def run_races(races: Mapping[str, Race], threads: int, seconds: float) -> dict[str, list[Result]]:
    """For each race, one result a file."""
    # A process has one thread pool, which cannot safely change once a model is loaded.
    return in_fresh_process(_run_races, races, threads, seconds)


def _run_races(races: Mapping[str, Race], threads: int, seconds: float) -> dict[str, list[Result]]:
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    names = with_progress(list(races), f"Timing, threads: {threads}")
    return {name: _run_race(races[name], threads, seconds) for name in names}


def _run_race(race: Race, threads: int, seconds: float) -> list[Result]:
    if race.prepare:
        race.prepare()
    calls, expected = Workload.load(race.workload)
    binders = [
        _load_onnx(path, threads) if path.suffix == ".onnx" else _load_pte(path)
        for path in race.files
    ]
    errors = []
    for bind in binders:
        outputs = list(map(torch.as_tensor, [bind(inputs)() for inputs in calls][-1]))
        # ExecuTorch's own files return their updated state ahead of the model's outputs.
        errors.append(max(map(relative_error, outputs[-len(expected) :], expected)))
    samples = time_interleaved([bind(calls[-1]) for bind in binders], seconds)
    return [Result(times, error) for times, error in zip(samples, errors, strict=True)]


def _load_pte(path: Path) -> _Binder:
    from executorch.extension.pybindings import portable_lib

    program = portable_lib._load_program(str(path))
    method = program.load_method("forward")
    # The method borrows from the program, which the default keeps alive.
    return lambda inputs, owner=program: functools.partial(method, list(inputs))


def _load_onnx(path: Path, threads: int) -> _Binder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: functools.partial(
        session.run, None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    )


def latency_row(label: str, target: float | None, ours: Result, peer: Result) -> dict[str, str]:
    speed_up = ours.speed_up_over(peer)
    return {
        "Model": label,
        "Ours, ms": f"{ours.best_seconds * 1000:.3f}",
        "ExecuTorch, ms": f"{peer.best_seconds * 1000:.3f}",
        "Speed-up": f"{speed_up:.2f}",
        "By best times": f"{peer.best_seconds / ours.best_seconds:.2f}",
        "Target": at_least(speed_up, target) if target else "",
    }
