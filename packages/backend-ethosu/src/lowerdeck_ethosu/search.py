"""Tries Vela's schedules on a model's regions, and keeps the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lowerdeck import UnsupportedError
from lowerdeck_ethosu.vela import Compiled, Schedule

TOLERATED_SLOWDOWN = 1.01
SMALLEST = Schedule("Size", 0)

_FINEST_STEP = 0.02
_MOST_PROBES = 8
_PROBED_BYTES = 8 << 20
"""Vela's time follows the size of its result, so larger models get fewer probes."""
_COMMAND_WEIGHT = 16
_MANY_OPERATIONS = 400
"""Past this, placing tensors in memory is most of Vela's time."""


@dataclass(frozen=True)
class Goal:
    optimize: Literal["speed", "size"]
    sram_budget: int | None
    """With `speed`, the fastest that fits is wanted, and not a smaller one that is nearly so."""
    sram_limit: int
    """What the memory mode allows."""


def candidates(compile: Callable[[Schedule], Compiled], goal: Goal) -> list[Compiled]:
    """Results for one region. Cycles do not fall steadily with SRAM, so any may be the best."""
    smallest = compile(SMALLEST)
    if goal.optimize == "size":
        return [smallest, compile(Schedule("Performance", smallest.sram_bytes))]
    limit = min(goal.sram_limit, goal.sram_limit if goal.sram_budget is None else goal.sram_budget)
    is_long = len(smallest.operations) > _MANY_OPERATIONS
    if is_long and goal.sram_budget is None:
        sketch = compile(Schedule("Performance", limit, reuses_memory=False))
        if smallest.cycles <= TOLERATED_SLOWDOWN * sketch.cycles:
            return [smallest]
    found = [smallest, compile(Schedule("Performance", limit))]
    if goal.sram_budget is not None:
        found.append(compile(Schedule("Performance", goal.sram_limit)))
    too_little, enough = smallest.sram_bytes, min(found[1].sram_bytes, limit)
    work = len(smallest.constants) + _COMMAND_WEIGHT * len(smallest.commands)
    for _ in range(1 if is_long else min(max(_PROBED_BYTES // work, 1), _MOST_PROBES)):
        if enough - too_little <= _FINEST_STEP * enough:
            break
        # Cycles mostly stay flat until SRAM is nearly at its least.
        tried = too_little + (enough - too_little) // 4
        found.append(probe := compile(Schedule("Performance", tried)))
        if probe.cycles <= TOLERATED_SLOWDOWN * min(each.cycles for each in found):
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
