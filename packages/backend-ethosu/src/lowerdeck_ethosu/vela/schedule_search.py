"""Compiles each region with several of Vela's schedules, and chooses the best combination."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lowerdeck import UnsupportedError
from lowerdeck_ethosu.vela.driver import Compiled, Schedule
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_ethosu.vela.region_graph import SMALLEST, RegionGraph

TOLERATED_SLOWDOWN = 1.01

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
    """The user's SRAM limit. With one, `speed` means the fastest schedule that fits, even if a
    smaller one is nearly as fast.
    """
    sram_limit: int
    """The SRAM that the memory mode allows."""

    @property
    def allowed_sram(self) -> int:
        budget = self.sram_budget
        return self.sram_limit if budget is None else min(self.sram_limit, budget)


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

    limit = goal.allowed_sram
    wants_quick_search = graph.is_long and goal.optimize == "speed" and goal.sram_budget is None
    # A smaller cache costs cycles, and Vela takes very long to pack a long graph into one.
    if wants_quick_search and graph.has_cache and fastest_within(limit):
        return found
    found.append(smallest := graph.compile(SMALLEST))
    if goal.optimize == "size":
        attempt(Schedule("Performance", smallest.sram_bytes))
        return found
    if wants_quick_search and not graph.has_cache:
        with contextlib.suppress(VelaError):
            unpacked = graph.compile(Schedule("Performance", limit, reuses_memory=False))
            if smallest.cycles <= TOLERATED_SLOWDOWN * unpacked.cycles:
                return found
    fastest = fastest_within(limit) or smallest
    if goal.sram_budget is not None:
        attempt(Schedule("Performance", goal.sram_limit))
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

    Regions run in turn, so their cycles add up and they share the SRAM.
    """
    least = max((min(each.sram_bytes for each in found) for found in regions), default=0)
    limit = goal.allowed_sram
    if least > limit:
        cause = "`sram_budget`" if limit == goal.sram_budget else "The memory mode"
        raise UnsupportedError(
            f"{cause} allows {limit} bytes of SRAM, and the least that this model runs in is "
            f"{least} bytes. Allow that much, shrink the model's largest activations, or keep "
            "them in DRAM with the memory mode Dedicated_Sram."
        )

    def fastest_within(sram_bytes: int) -> list[Compiled]:
        return [
            min(
                (each for each in found if each.sram_bytes <= sram_bytes),
                key=lambda each: (each.cycles, each.sram_bytes),
            )
            for found in regions
        ]

    if goal.optimize == "size":
        return fastest_within(least)
    fastest = fastest_within(limit)
    if goal.sram_budget is not None:
        return fastest
    tolerated = TOLERATED_SLOWDOWN * sum(each.cycles for each in fastest)
    sizes = sorted({each.sram_bytes for found in regions for each in found})
    choices = (fastest_within(size) for size in sizes if size >= least)
    return next((c for c in choices if sum(each.cycles for each in c) <= tolerated), fastest)
