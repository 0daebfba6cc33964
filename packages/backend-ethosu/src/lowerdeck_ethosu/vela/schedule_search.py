"""Tries Vela's schedules on a model's regions, and keeps the best."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lowerdeck import UnsupportedError
from lowerdeck_ethosu.vela.driver import Compiled, Schedule
from lowerdeck_ethosu.vela.region_graph import SMALLEST, RegionGraph
from lowerdeck_ethosu.vela_server import VelaError

TOLERATED_SLOWDOWN = 1.01

_FINEST_STEP = 0.02
_MOST_PROBES = 8
_PROBED_BYTES = 8 << 20
"""Vela's time follows the size of its result, so larger models get fewer probes."""
_COMMAND_WEIGHT = 16
_SHARES = (1, 0.9, 0.7)
"""Of the SRAM limit, to ask for in turn until Vela manages one."""


@dataclass(frozen=True)
class Goal:
    optimize: Literal["speed", "size"]
    sram_budget: int | None
    """With `speed`, the fastest that fits is wanted, and not a smaller one that is nearly so."""
    sram_limit: int
    """What the memory mode allows."""


def candidates(source: RegionGraph, goal: Goal) -> list[Compiled]:
    """Results for one region. Cycles do not fall steadily with SRAM, so any may be the best."""
    found: list[Compiled] = []

    def attempt(schedule: Schedule) -> Compiled | None:
        """Vela fails where it cannot pack a cache, and other schedules may still do."""
        with contextlib.suppress(VelaError):
            found.append(source.compile(schedule))
            return found[-1]
        return None

    def fastest_within(limit: int) -> Compiled | None:
        results = (attempt(Schedule("Performance", int(limit * share))) for share in _SHARES)
        return next(filter(None, results), None)

    limit = min(goal.sram_limit, goal.sram_limit if goal.sram_budget is None else goal.sram_budget)
    is_hurried = source.is_long and goal.optimize == "speed" and goal.sram_budget is None
    # A smaller cache costs cycles, and Vela takes very long to pack a long graph into one.
    if is_hurried and source.has_cache and fastest_within(limit):
        return found
    found.append(smallest := source.compile(SMALLEST))
    if goal.optimize == "size":
        attempt(Schedule("Performance", smallest.sram_bytes))
        return found
    if is_hurried and not source.has_cache:
        with contextlib.suppress(VelaError):
            sketch = source.compile(Schedule("Performance", limit, reuses_memory=False))
            if smallest.cycles <= TOLERATED_SLOWDOWN * sketch.cycles:
                return found
    fastest = fastest_within(limit) or smallest
    if goal.sram_budget is not None:
        attempt(Schedule("Performance", goal.sram_limit))
    too_little, enough = smallest.sram_bytes, min(fastest.sram_bytes, limit)
    work = len(smallest.constants) + _COMMAND_WEIGHT * len(smallest.commands)
    for _ in range(1 if source.is_long else min(max(_PROBED_BYTES // work, 1), _MOST_PROBES)):
        if enough - too_little <= _FINEST_STEP * enough:
            break
        # Cycles mostly stay flat until SRAM is nearly at its least.
        tried = too_little + (enough - too_little) // 4
        probe = attempt(Schedule("Performance", tried))
        if probe and probe.cycles <= TOLERATED_SLOWDOWN * min(each.cycles for each in found):
            enough = min(tried, probe.sram_bytes)
        else:
            too_little = tried
    return found


def choose(regions: Sequence[Sequence[Compiled]], goal: Goal) -> list[Compiled]:
    """One result for each region. They run in turn, so cycles add up and SRAM is shared."""
    least = max((min(each.sram_bytes for each in found) for found in regions), default=0)
    limit = min(goal.sram_limit, goal.sram_limit if goal.sram_budget is None else goal.sram_budget)
    if least > limit:
        source = "`sram_budget`" if limit == goal.sram_budget else "The memory mode"
        raise UnsupportedError(
            f"{source} allows {limit} bytes of SRAM, and the least that this model runs in is "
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
