"""Arithmetic on the axis permutations of transposes, and on the axes of reshapes."""

from collections.abc import Sequence

from lowerdeck.ir import Shape, dims

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    """Return the order of the transpose that undoes a transpose by `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def compose(first: Sequence[int], second: Sequence[int]) -> Order:
    """Return the order of the one transpose that does `first` and then `second`."""
    return tuple(first[axis] for axis in second)


def moves_data(shape: Shape, order: Sequence[int]) -> bool:
    """Return whether a transpose changes the order of elements, not only of axes of size 1."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved != sorted(moved)


def matching_groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pair up the smallest runs of axes that hold the same elements before and after a reshape.

    Axes of size 1 are left out. Return None if the sizes cannot be matched.
    """
    left = [axis for axis, size in enumerate(source) if size != 1]
    right = [axis for axis, size in enumerate(result) if size != 1]
    groups = []
    while left and right:
        group = [left.pop(0)], [right.pop(0)]
        left_size, right_size = source[group[0][0]], result[group[1][0]]
        while left_size != right_size:
            if left and dims.upper(left_size) < dims.upper(right_size):
                group[0].append(left.pop(0))
                left_size *= source[group[0][-1]]
            elif right:
                group[1].append(right.pop(0))
                right_size *= result[group[1][-1]]
            else:
                return None
        groups.append(group)
    return None if left or right else groups
