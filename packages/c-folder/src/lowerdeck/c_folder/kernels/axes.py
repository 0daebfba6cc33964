"""Regroups shapes of any rank into the few axes that a kernel takes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

Sizes = tuple[int, ...]
"""A static shape, or a stride or a count for each axis."""


def strides_of(shape: Sequence[int]) -> Sizes:
    """Return a shape's strides in elements. An axis of size 1 gets 0, so that it broadcasts."""
    return tuple(0 if n == 1 else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))


@dataclass(frozen=True)
class Part:
    """How one tensor takes part in a kernel call that is repeated in loops."""

    strides: Sizes
    """The elements by which each loop advances the pointer to the tensor."""
    shape: Sizes
    """The shape that one call sees."""


def broadcast_parts(shapes: Sequence[Sizes], rank: int) -> tuple[Sizes, list[Part]]:
    """Fit shapes that broadcast to a kernel of `rank` axes. The first shape is the result's.

    Neighbouring axes that broadcast alike are merged, and any still left over become loops around
    the call. Return the loops' counts, and a `Part` for each shape.
    """
    columns = [column for column in zip(*shapes, strict=True) if column[0] != 1]
    runs = [list(run) for _, run in itertools.groupby(columns, lambda c: [n == 1 for n in c])]
    ones = [1] * (rank - len(runs))
    merged = [(*ones, *(math.prod(c[i] for c in run) for run in runs)) for i in range(len(shapes))]
    outer = len(merged[0]) - rank
    return merged[0][:outer], [Part(strides_of(each)[:outer], each[outer:]) for each in merged]


def reduction_runs(shape: Sizes, axes: Sequence[int]) -> list[tuple[int, bool]]:
    """Merge neighbouring axes. Return the size of each run, and whether it is reduced."""
    filled = [(size, axis in axes) for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(filled, lambda item: item[1])
    return [(math.prod(size for size, _ in run), is_reduced) for is_reduced, run in runs]


def rows_count_width(shape: Sizes, axes: Sequence[int]) -> Sizes | None:
    """Regroup a shape as [rows, count, width], of which a kernel reduces the middle axis.

    Return None if the reduced axes are not neighbours.
    """
    runs = reduction_runs(shape, axes)
    reduced = [index for index, (_, is_reduced) in enumerate(runs) if is_reduced]
    if len(reduced) > 1:
        return None
    sizes, middle = [*(size for size, _ in runs), 1], reduced[0] if reduced else len(runs)
    return math.prod(sizes[:middle]), sizes[middle], math.prod(sizes[middle + 1 :])
