"""The memory planner: places buffers in one arena, so that live buffers never overlap."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lowerdeck.ir import Value

Place = TypeVar("Place")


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
    anchor: "tuple[Buffer, int] | None" = None
    """Another buffer, and the distance in bytes from its start at which this one must lie.

    An accelerator may fix where its operands lie in its working memory. They keep their own
    lifetimes, so the rest of that memory is free before and after the call.
    """


_Group = dict[Buffer, int]
"""A buffer and those anchored to it, each with its distance from that buffer's start."""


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
    groups: dict[Buffer, _Group] = {}
    for buffer in transient:
        leader, distance = buffer.anchor or (buffer, 0)
        groups.setdefault(leader, {})[buffer] = distance
    neighbours = _alive_together(transient)
    order = [groups[leader] for leader in sorted(groups, key=lambda buffer: -buffer.size)]
    if len(groups) < len(transient):
        # A group fits a gap less easily than one buffer, so placing groups first may be better.
        orders = [order, sorted(order, key=lambda group: len(group) == 1)]
        order = min(orders, key=lambda each: _place(each, neighbours, base, alignment))
    return _place(order, neighbours, base, alignment)


def _place(
    groups: Sequence[_Group], neighbours: Mapping[Buffer, list[Buffer]], base: int, alignment: int
) -> int:
    """Put each group in turn at the lowest offset where it fits, and return the highest end."""
    placed: set[Buffer] = set()
    for group in groups:
        # The group cannot start strictly between the two ends of any of these ranges.
        taken = sorted(
            (other.offset - distance - buffer.size, other.offset + other.size - distance)
            for buffer, distance in group.items()
            for other in placed.intersection(neighbours[buffer])
        )
        start = base
        for low, high in taken:
            if start <= low:
                break
            start = max(start, align(high, alignment))
        for buffer, distance in group.items():
            buffer.offset = start + distance
        placed.update(group)
    return max((buffer.offset + buffer.size for buffer in placed), default=base)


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


def in_safe_order(
    copies: Iterable[tuple[Place, Place]],
    overlap: Callable[[Place, Place], bool],
    set_aside: Callable[[Place], Place],
) -> Iterator[tuple[Place, Place]]:
    """Yield `(source, destination)` pairs so that no copy overwrites the source of a later one.

    Where copies form a cycle, as in a swap, `set_aside` copies one source to a temporary.
    """
    pending = list(copies)
    while pending:
        for position, (_, destination) in enumerate(pending):
            if not any(overlap(source, destination) for source, _ in pending):
                yield pending.pop(position)
                break
        else:
            source, destination = pending.pop(0)
            pending.append((set_aside(source), destination))
