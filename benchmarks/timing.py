"""Clocks: processor time for compilers, and interleaved wall time for compiled models."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil

_Result = TypeVar("_Result")

_MIN_ROUNDS = 10
_WARMING_CALLS = {0.01: 3, 0.1: 1}
"""The untimed calls before each timed one, by the seconds that an action stays under.

After a single call, a small model is still several percent slower if another runtime ran before it.
"""


def timed(action: Callable[[], _Result]) -> tuple[_Result, float]:
    """Return an action's result and its processor time, which includes that of child processes."""
    gc.collect()
    start = _cpu_clock()
    result = action()
    return result, _cpu_clock() - start


def _cpu_clock() -> float:
    process = psutil.Process()
    children = [child.cpu_times() for child in process.children(recursive=True)]
    running = sum(each.user + each.system for each in children)
    ended = sum(x.children_user + x.children_system for x in (process.cpu_times(), *children))
    return time.process_time() + running + ended


def time_interleaved(
    actions: Sequence[Callable[[], object]],
    seconds: float,
    warms: bool = False,
    least_rounds: int = _MIN_ROUNDS,
    pause: float = 0.0,
) -> list[list[float]]:
    """Return each action's wall times. The actions take turns, so that noise slows all alike.

    With `warms`, a short action also runs just before it is timed, so that what it finds in the
    caches does not depend on which action came before. `pause` is the seconds to wait before each
    turn, in which the idle threads of the last action stop spinning.
    """
    samples: list[list[float]] = [[] for _ in actions]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < least_rounds or time.perf_counter() < deadline:
        for action, times in zip(actions, samples, strict=True):
            if pause:
                time.sleep(pause)
            for _ in range(_warming_calls(times[-1] if times else 0) if warms else 0):
                action()
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    return samples


def _warming_calls(seconds: float) -> int:
    return next((calls for limit, calls in _WARMING_CALLS.items() if seconds < limit), 0)


def median_ratio(times: Sequence[float], others: Sequence[float]) -> float:
    """Return the median of the rounds' ratios, since a machine drifts little within a round."""
    return statistics.median(x / y for x, y in zip(times, others, strict=True))
