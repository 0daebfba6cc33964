"""Times files against each other, on ExecuTorch's runtime or on a peer's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from benchmarks.processes import in_fresh_process
from benchmarks.timing import median_ratio, time_interleaved
from benchmarks.workloads import Workload
from lowerdeck.verification import relative_error

_Key = TypeVar("_Key")
Binder = Callable[..., Callable[[], Sequence[Any]]]
"""A function that takes inputs, and returns a call that does nothing but run a model on them."""
Loader = Callable[[Path, int], Binder]
"""A function that loads a file on a peer's runtime, with a number of threads."""


@dataclass(frozen=True)
class Comparison:
    """Files of one model to time in turns, and the saved `Workload` to run them on."""

    files: Sequence[Path]
    workload: Path
    prepare: Callable[[], None] | None = None
    """A function that the timing process calls before it loads the files."""
    loaders: Mapping[int, Loader] = field(default_factory=dict)
    """The loader of each file that is not a `.pte`, by the file's position."""


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]
    """The file's time in each round. A round runs every file of the comparison once."""
    error: float
    """The relative L2 error against eager PyTorch, for the worst of the outputs."""

    @property
    def best_seconds(self) -> float:
        return min(self.seconds)

    @property
    def milliseconds(self) -> str:
        """The best time, formatted for a table."""
        return f"{self.best_seconds * 1000:.3f}"

    def speed_up_over(self, other: "Timing") -> float:
        return median_ratio(other.seconds, self.seconds)


def time_files(
    comparisons: Mapping[_Key, Comparison], threads: int, seconds: float
) -> dict[_Key, list[Timing]]:
    """Run the comparisons one after another, and return the timing of each file in each."""
    # A process has one thread pool, which cannot safely change once a model is loaded.
    timings = in_fresh_process(_compare_all, list(comparisons.values()), threads, seconds)
    return dict(zip(comparisons, timings, strict=True))


def _compare_all(comparisons: list[Comparison], threads: int, seconds: float) -> list[list[Timing]]:
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    progress = tqdm(comparisons, f"Timing, threads: {threads}", disable=None)
    return [_compare(each, threads, seconds) for each in progress]


def _compare(comparison: Comparison, threads: int, seconds: float) -> list[Timing]:
    if comparison.prepare:
        comparison.prepare()
    calls, expected = Workload.load(comparison.workload)
    binders = [
        load(path, threads) if (load := comparison.loaders.get(position)) else load_pte(path)
        for position, path in enumerate(comparison.files)
    ]
    errors = []
    for bind in binders:
        outputs = list(map(torch.as_tensor, [bind(inputs)() for inputs in calls][-1]))
        # ExecuTorch's own files return their updated state ahead of the model's outputs.
        errors.append(max(map(relative_error, outputs[-len(expected) :], expected)))
    # Of two files each follows the other. Of more, only some follow one on the same runtime.
    samples = time_interleaved([bind(calls[-1]) for bind in binders], seconds, len(binders) > 2)
    return [Timing(times, error) for times, error in zip(samples, errors, strict=True)]


def load_pte(path: Path) -> Binder:
    from executorch.extension.pybindings import portable_lib

    program = portable_lib._load_program(str(path))
    method = program.load_method("forward")
    # The method borrows memory from the program, so the default argument keeps the program alive.
    return lambda inputs, owner=program: functools.partial(method, list(inputs))
