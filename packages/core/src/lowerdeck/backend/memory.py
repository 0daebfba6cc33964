"""The memory planner: places buffers in one arena, so that those alive together never overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowerdeck.ir import Value


@dataclass(eq=False)
class Buffer:
    """Bytes that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int
    is_persistent: bool = False
    """It lives from one call to the next, so nothing ever shares it."""
    offset: int = 0
    value: Value | None = None
    """The first that it holds, by which a report names it."""


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def plan_arena(buffers: Iterable[Buffer], alignment: int) -> int:
    """Give each buffer an offset, and return the size of the arena.

    The largest go first, each into the lowest gap among the buffers that it lives beside.
    """
    base = 0
    transient = []
    for buffer in buffers:
        if buffer.is_persistent:
            buffer.offset, base = base, align(base + buffer.size, alignment)
        else:
            transient.append(buffer)
    neighbours = _alive_together(transient)
    placed: set[Buffer] = set()
    for buffer in sorted(transient, key=lambda buffer: -buffer.size):
        buffer.offset = base
        for other in sorted(
            placed.intersection(neighbours[buffer]), key=lambda other: other.offset
        ):
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = max(buffer.offset, align(other.offset + other.size, alignment))
        placed.add(buffer)
    return max((buffer.offset + buffer.size for buffer in transient), default=base)


def _alive_together(buffers: Sequence[Buffer]) -> dict[Buffer, list[Buffer]]:
    neighbours: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [other for other in alive if other.last >= buffer.first]
        neighbours[buffer] = list(alive)
        for other in alive:
            neighbours[other].append(buffer)
        alive.append(buffer)
    return neighbours
