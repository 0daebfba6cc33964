"""Regroups a reduction of any rank into the four axes that nnlib takes."""

from collections.abc import Sequence

from lowerdeck.c_folder.kernels import Sizes, reduction_runs

_MOST_REDUCTION_AXES = 4
_LONGEST_REDUCED_AXIS = 1024


def reduction_for_nnlib(shape: Sizes, axes: Sequence[int]) -> tuple[Sizes, Sizes] | None:
    """Regroup a shape into nnlib's four axes, and return it with the reduced ones among them.

    A reduced axis that is too long for nnlib is factored. Return None if the shape cannot fit.
    """
    runs = []
    for size, is_reduced in reduction_runs(shape, axes):
        while is_reduced and size > _LONGEST_REDUCED_AXIS:
            factor = next(n for n in range(_LONGEST_REDUCED_AXIS, 0, -1) if size % n == 0)
            if factor == 1:
                return None
            runs.append((factor, True))
            size //= factor
        runs.append((size, is_reduced))
    if not any(is_reduced for _, is_reduced in runs):
        runs.append((1, True))
    if len(runs) > _MOST_REDUCTION_AXES:
        return None
    runs = [(1, False)] * (_MOST_REDUCTION_AXES - len(runs)) + runs
    reduced = tuple(axis for axis, (_, is_reduced) in enumerate(runs) if is_reduced)
    return tuple(size for size, _ in runs), reduced
