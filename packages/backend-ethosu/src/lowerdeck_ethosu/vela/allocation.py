"""Reads where Vela placed each tensor, from the listing of its option `verbose_allocation`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowerdeck.backend import Buffer, align
from lowerdeck_ethosu.simulator.memory import CONSTANTS, FAST_SCRATCH, SCRATCH

ALIGNMENT = 16

_HEADING = re.compile(
    r"^(?:Allocation, memory .* mask: (.*)|Tensor Allocation for read-only.*)$", re.M
)
_ROW = re.compile(
    r"^ *(-?\d+) - +(\d+): +(0x\w+) - +(0x\w+): +\d+: +\d+: \w+ +: (.*)$", re.MULTILINE
)


class Placement(NamedTuple):
    """One tensor's addresses in a memory region, and the steps during which it is live."""

    region: int
    name: str
    first_step: int
    """The step at which the tensor becomes live. All regions count the same steps."""
    last_step: int
    start: int
    end: int
    """The address after the tensor's last byte."""


def placements_in(listing: str) -> list[Placement]:
    _, *parts = _HEADING.split(listing)
    return [
        Placement(_region(usage), name, int(first), int(last), int(start, 16), int(end, 16))
        for usage, rows in zip(parts[::2], parts[1::2], strict=True)
        for first, last, start, end, name in _ROW.findall(rows)
    ]


def peak_bytes(placements: Iterable[Placement], region: int) -> int:
    """Return the most bytes that are live in a region at once. No allocation can use less."""
    return max(_live_bytes(_buffers(placements, region)))


def packs_at_once(placements: Iterable[Placement], region: int) -> bool:
    """Return whether Vela's first allocation reaches `peak_bytes`, which ends its search.

    This repeats Vela's heuristic: each tensor gets the lowest free address, starting with the
    tensors that are live in the fullest steps.
    """
    buffers = _buffers(placements, region)
    live = _live_bytes(buffers)
    peak = max(live)

    def rank(each: Buffer) -> tuple[int, ...]:
        fullest = max(live[each.first : each.last + 1])
        return -fullest, each.first - each.last, each.first, -each.size

    taken: list[list[tuple[int, int]]] = [[] for _ in live]
    for each in sorted(buffers, key=rank):
        steps, address = taken[each.first : each.last + 1], 0
        for start, end in sorted({span for step in steps for span in step}):
            if start < address + each.size:
                address = max(address, end)
        if address + each.size > peak:
            return False
        for step in steps:
            step.append((address, address + each.size))
    return True


def _buffers(placements: Iterable[Placement], region: int) -> list[Buffer]:
    # Tensors that share a buffer are listed with the same steps and addresses.
    distinct = {each._replace(name="") for each in placements if each.region == region}
    return [
        Buffer(align(each.end - each.start, ALIGNMENT), each.first_step, each.last_step)
        for each in distinct
    ]


def _live_bytes(buffers: Sequence[Buffer]) -> list[int]:
    changes = [0] * (max((each.last for each in buffers), default=0) + 2)
    for each in buffers:
        changes[each.first] += each.size
        changes[each.last + 1] -= each.size
    return list(itertools.accumulate(changes))


def _region(usage: str | None) -> int:
    return CONSTANTS if usage is None else SCRATCH if "FeatureMap" in usage else FAST_SCRATCH
