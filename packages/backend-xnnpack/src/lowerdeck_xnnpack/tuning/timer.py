"""Times compiled files against each other on the stock runtime, in a worker process."""

import contextlib
import itertools
import math
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowerdeck import LowerdeckError
from lowerdeck.backend import Artifact, Remote, Worker
from lowerdeck.pte import PteFile
from lowerdeck_xnnpack import runtime
from lowerdeck_xnnpack.tuning.calls import Call

Times = NDArray[np.float64]
"""The seconds of each call, by file, round and call."""

LEAST_ROUNDS = 7
"""With fewer rounds, even a file that wins them all could have done so by chance."""
_MOST_ROUNDS = 400
_WARM_UP_SECONDS = 0.005
"""A call shorter than this is run once more before it is timed, to refill the caches."""


@dataclass(frozen=True)
class Loaded:
    """A file in the runtime, and the outputs of its first calls."""

    number: int
    outputs: Sequence[Sequence[Any]]


class Timer:
    """Loads files into a runtime of their own, and times them in turns."""

    def __init__(self, remote: Remote, folder: Path) -> None:
        self._remote, self._folder, self._numbers = remote, folder, itertools.count()

    def load(self, artifact: Artifact, calls: Sequence[Call]) -> Loaded:
        """Load a file and make its calls once. Raise a `LowerdeckError` if one of them fails."""
        number = next(self._numbers)
        artifact.save(path := self._folder / f"{number}.pte")
        file = PteFile.open(path)
        laid_out = [(call.method, file.lay_out(call.method, call.inputs)) for call in calls]
        return Loaded(number, self._remote.call("load", number, file, laid_out))

    def unload(self, *files: Loaded) -> None:
        """Free the memory and the disk space of some files."""
        for each in files:
            self._remote.call("unload", each.number)
            for path in self._folder.glob(f"{each.number}.*"):
                path.unlink()

    def race(
        self, files: Sequence[Loaded], seconds: float, limit: float, warm: bool = True
    ) -> Times:
        """Time the files for about `seconds`, or up to `limit` if that gives too few rounds.

        Unless `warm` is set, each file starts with the caches as the others have left them.
        """
        return np.array(self._remote.call("race", [x.number for x in files], seconds, limit, warm))


@contextlib.contextmanager
def open_timer(threads: int, seconds: float) -> Iterator[Timer]:
    """Start a runtime for timing, which is killed if it is still in use after `seconds`.

    The runners' shared runtime will not do, since its number of threads must not change.
    """
    with tempfile.TemporaryDirectory(prefix="lowerdeck-tuning-") as folder:
        worker = Worker("The runtime")
        watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), worker.interrupt)
        try:
            watchdog.start()
            yield Timer(Remote(_Runtime, threads, worker=worker), Path(folder))
        finally:
            watchdog.cancel()
            worker.stop()


class _Program:
    """A loaded file and its calls, in the worker process."""

    def __init__(self, file: PteFile, calls: Sequence[tuple[str, list[Any]]]) -> None:
        self._file, self._given = file, calls
        self.outputs = self._restart()
        self._seconds = [math.inf] * len(calls)

    def _restart(self) -> list[Any]:
        self._program, methods = runtime.load(self._file)
        self._calls = [
            (methods[name], [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs])
            for name, inputs in self._given
        ]
        return [method(inputs) for method, inputs in self._calls]

    def time(self, warm: bool) -> list[float]:
        """Return the seconds of each call."""
        try:
            return self._time(warm)
        except RuntimeError:
            # State may allow only so many calls, as a key-value cache does that fills up.
            self._restart()
        try:
            return self._time(warm=False)
        except RuntimeError as error:
            raise LowerdeckError("the model's state lets it be called only once") from error

    def _time(self, warm: bool) -> list[float]:
        for index, (method, inputs) in enumerate(self._calls):
            for _ in range(1 + (warm and self._seconds[index] < _WARM_UP_SECONDS)):
                start = time.perf_counter()
                method(inputs)
                self._seconds[index] = time.perf_counter() - start
        return list(self._seconds)


class _Runtime:
    """The loaded files, in the worker process."""

    def __init__(self, threads: int) -> None:
        runtime.set_threads(threads)
        self._programs: dict[int, _Program] = {}

    def load(self, number: int, file: PteFile, calls: Sequence[tuple[str, list[Any]]]) -> Any:
        self._programs[number] = _Program(file, calls)
        return self._programs[number].outputs

    def unload(self, number: int) -> None:
        del self._programs[number]

    def race(
        self, numbers: Sequence[int], seconds: float, limit: float, warm: bool
    ) -> list[list[list[float]]]:
        times: dict[int, list[list[float]]] = {number: [] for number in numbers}
        start = time.perf_counter()
        for done in range(1, _MOST_ROUNDS + 1):
            # Alternating the order is fair, but lets a file follow itself, with warm caches.
            for number in numbers[:: -1 if warm and done % 2 else 1]:
                times[number].append(self._programs[number].time(warm))
            spent = time.perf_counter() - start
            if spent + spent / done > limit or (spent > seconds and done >= LEAST_ROUNDS):
                break
        return list(times.values())
