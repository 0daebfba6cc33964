"""Clocks: processor time for compilers, and interleaved wall time for compiled models."""

import gc
import os
import time
from collections.abc import Callable, Sequence

import psutil

_MIN_ROUNDS = 10


def cpu_seconds(action: Callable[[], object]) -> float:
    """The processor time of one call, with that of any program that it starts."""
    gc.collect()
    start = _cpu_clock()
    action()
    return _cpu_clock() - start


def _cpu_clock() -> float:
    ended = os.times()
    running = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    of_running = sum(each.user + each.system for each in running)
    return time.process_time() + ended.children_user + ended.children_system + of_running


def time_interleaved(actions: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Each action's wall times. They take turns, so that a busy moment slows them all alike."""
    samples: list[list[float]] = [[] for _ in actions]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for action, times in zip(actions, samples, strict=True):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    return samples
