"""Compiles each region with several of Vela's schedules, and chooses the best combination."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lowerdeck import UnsupportedError
from lowerdeck_ethosu.vela.driver import Compiled, Schedule
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_ethosu.vela.region_graph import SMALLEST, RegionGraph

TOLERATED_SLOWDOWN = 1.01

_LEAST_SAVING = 4096
"""A slower schedule must save this many bytes of SRAM to be chosen."""
_FINEST_STEP = 0.02
_MOST_ATTEMPTS = 8
_SEARCH_BUDGET_BYTES = 8 << 20
"""Vela's run time grows with the size of its result, so larger models get fewer attempts."""
_COMMAND_WEIGHT = 16
"""Against the search budget, one byte of commands counts as this many bytes of constants."""
_LIMIT_FRACTIONS = (1, 0.9, 0.7)
"""The fractions of the SRAM limit to ask for in turn, until Vela succeeds with one."""


@dataclass(frozen=True)
class Goal:
    """Whether a schedule should be fast or small, and how much SRAM it may use."""

    optimize: Literal["speed", "size"]
    sram_budget: int | None
    """The user's limit on `total_sram`. With one, `speed` means the fastest schedule that fits,
    even if a smaller one is nearly as fast.
    """
    sram_limit: int
    """The SRAM that the memory mode allows the NPU to work in."""
    total_sram: Callable[[Sequence[Compiled]], int]
    """Returns all the SRAM that the model needs, given one result for each region."""
    sram_elsewhere: int = 0
    """About how much of `total_sram` is not the NPU's working memory."""


def candidates(graph: RegionGraph, goal: Goal) -> list[Compiled]:
    """Compile one region with several schedules, and return all results.

    Cycles do not fall steadily as SRAM grows, so any of the results may be the best.
    """
    found: list[Compiled] = []

    def attempt(schedule: Schedule) -> Compiled | None:
        """Try a schedule. Vela fails if it cannot pack the cache, but others may work."""
        with contextlib.suppress(VelaError):
            found.append(graph.compile(schedule))
            return found[-1]
        return None

    def fastest_within(limit: int) -> Compiled | None:
        results = (
            attempt(Schedule("Performance", int(limit * fraction))) for fraction in _LIMIT_FRACTIONS
        )
        return next(filter(None, results), None)

    limit, budget = goal.sram_limit, goal.sram_budget
    wants_quick_search = graph.is_long and goal.optimize == "speed" and budget is None
    # A smaller cache costs cycles, and Vela takes very long to pack a long graph into one.
    if wants_quick_search and graph.has_cache and fastest_within(limit):
        return found
    found.append(smallest := graph.compile(SMALLEST))
    if goal.optimize == "size" or budget is not None:
        attempt(Schedule("Performance", smallest.sram_bytes))
    if goal.optimize == "size":
        return found
    if budget is not None:
        # The NPU's memory may overlap other tensors, so a schedule with more of it may also fit.
        attempt(Schedule("Performance", limit))
        if budget - goal.sram_elsewhere < smallest.sram_bytes:
            return found
        attempt(Schedule("Performance", min(limit, budget)))
        limit = min(limit, budget - goal.sram_elsewhere)
    if wants_quick_search and not graph.has_cache:
        with contextlib.suppress(VelaError):
            unpacked = graph.compile(Schedule("Performance", limit, reuses_memory=False))
            if smallest.cycles <= TOLERATED_SLOWDOWN * unpacked.cycles:
                return found
    fastest = fastest_within(limit) or smallest
    too_little, enough = smallest.sram_bytes, min(fastest.sram_bytes, limit)
    work = len(smallest.constants) + _COMMAND_WEIGHT * len(smallest.commands)
    for _ in range(
        1 if graph.is_long else min(max(_SEARCH_BUDGET_BYTES // work, 1), _MOST_ATTEMPTS)
    ):
        if enough - too_little <= _FINEST_STEP * enough:
            break
        # Cycles mostly stay flat until SRAM is near its minimum, so search near that end.
        tried = too_little + (enough - too_little) // 4
        result = attempt(Schedule("Performance", tried))
        if result and result.cycles <= TOLERATED_SLOWDOWN * min(each.cycles for each in found):
            enough = min(tried, result.sram_bytes)
        else:
            too_little = tried
    return found


def choose(regions: Sequence[Sequence[Compiled]], goal: Goal) -> list[Compiled]:
    """Choose one result for each region.

    Regions run in turn, so their cycles add up and they share the NPU's working memory.
    """
    choices = sorted(_combinations(regions), key=lambda each: (_cycles(each), _working_sram(each)))
    allowed = [each for each in choices if _working_sram(each) <= goal.sram_limit]
    if not allowed:
        raise _too_little_sram("The memory mode", goal.sram_limit, min(map(_working_sram, choices)))
    budget = goal.sram_budget
    if goal.optimize == "size":
        allowed = [min(allowed, key=goal.total_sram)]
    if budget is None:
        fastest, tolerated = allowed[0], TOLERATED_SLOWDOWN * _cycles(allowed[0])
        small = min((each for each in allowed if _cycles(each) <= tolerated), key=_working_sram)
        return small if _working_sram(fastest) - _working_sram(small) >= _LEAST_SAVING else fastest
    totals = []
    for choice in allowed:
        totals.append(goal.total_sram(choice))
        if totals[-1] <= budget:
            return choice
    raise _too_little_sram("`sram_budget`", budget, min(totals))


def _combinations(regions: Sequence[Sequence[Compiled]]) -> list[list[Compiled]]:
    """Combine each result with the other regions' fastest that need no more working memory."""
    least = max((min(each.sram_bytes for each in found) for found in regions), default=0)

    def fastest_within(sram_bytes: int) -> list[Compiled]:
        return [
            min(
                (each for each in found if each.sram_bytes <= sram_bytes),
                key=lambda each: (each.cycles, each.sram_bytes),
            )
            for found in regions
        ]

    combinations = [fastest_within(least)]
    for position, found in enumerate(regions):
        for result in found:
            combinations.append(fastest_within(max(least, result.sram_bytes)))
            combinations[-1][position] = result
    return list({tuple(map(id, each)): each for each in combinations}.values())


def _cycles(choice: Sequence[Compiled]) -> int:
    return sum(each.cycles for each in choice)


def _working_sram(choice: Sequence[Compiled]) -> int:
    return max((each.sram_bytes for each in choice), default=0)


def _too_little_sram(cause: str, allowed: int, least: int) -> UnsupportedError:
    return UnsupportedError(
        f"{cause} allows {allowed} bytes of SRAM, and the least that this model runs in is {least} "
        "bytes. Allow that much, shrink the model's largest activations, give it integer inputs "
        "with `Quantize(io=...)`, or choose a `memory_mode` that keeps less in SRAM: Shared_Sram "
        "leaves out the weights, and on U65 and U85 Dedicated_Sram also the activations."
    )
