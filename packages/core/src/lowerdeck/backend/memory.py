"""The memory planner: places buffers in one arena, so that live buffers never overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lowerdeck.ir import Value


@dataclass(eq=False)
class Buffer:
    """A block of memory that is live from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int
    is_persistent: bool = False
    """Whether the buffer keeps its contents between calls, so that no other shares its memory."""
    offset: int = 0
    """The buffer's position in the arena, which `plan_arena` sets."""
    value: Value | None = None
    """The first value that the buffer holds. The report names the buffer after it."""


def align(size: int, alignment: int) -> int:
    """Round `size` up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def plan_arena(buffers: Iterable[Buffer], alignment: int) -> int:
    """Set the offset of each buffer, and return the size of the arena.

    Persistent buffers come first. The others are placed largest first, each in the lowest gap
    between the buffers that are live at the same time.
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
    """Return, for each buffer, the buffers whose lifetimes overlap its own."""
    neighbours: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [other for other in alive if other.last >= buffer.first]
        neighbours[buffer] = list(alive)
        for other in alive:
            neighbours[other].append(buffer)
        alive.append(buffer)
    return neighbours
