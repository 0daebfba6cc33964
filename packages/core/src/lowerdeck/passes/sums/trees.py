"""Builds a long sum as a tree of short ones, whose error grows only with the tree's height."""

from collections.abc import Sequence

from lowerdeck.ir import Builder, Dim, Value, dims, ops, with_size
from lowerdeck.passes.constants import uniform

_BLOCK = 16
"""The number of terms in each short sum. It is a power of two, so that dividing by it is exact."""
_UNPADDED = ((0, 0), (0, 0))


def sum_by_tree(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Sum over `axes` as a tree of short sums. The axes stay, with size 1."""
    for run in _runs(x, axes):
        parts = x.shape[: run.start], x.shape[run.start : run.stop], x.shape[run.stop :]
        before, length, after = map(dims.product, parts)
        if length != 1:
            add_up = _static_sum if isinstance(length, int) else _dynamic_sum
            total = add_up(b, _reshaped(b, x, before, 1, length, after))
            x = _reshaped(b, total, *(1 if a in run else size for a, size in enumerate(x.shape)))
    return x


def mean_by_tree(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Compute a mean as a tree of short sums and one division. The axes stay, with size 1."""
    count = b.tensor(1.0, x.dtype)
    for run in _runs(x, axes):
        length = dims.product(x.shape[run.start : run.stop])
        if isinstance(length, int):
            count = b.mul(count, float(length))
        else:
            ones = ones_along(b, x, run.start)
            count = sum_by_tree(b, ones if uniform(count) == 1 else b.mul(ones, count), run)
    return b.div(sum_by_tree(b, x, axes), count)


def ones_along(b: Builder, x: Value, axis: int) -> Value:
    """Build a tensor of ones, with the size of `x` along one axis and size 1 along the others.

    The ones are made by padding a slice of `x`. That way they follow a dynamic size even inside a
    delegate, which cannot read a size as a number.
    """
    sizes = with_size((1,) * x.rank, axis, x.shape[axis])
    if sizes != x.shape:
        x = b.slice(x, starts=[0] * x.rank, sizes=sizes, steps=[1] * x.rank)
    rows = b.pad_axis(b.reshape(x, (1, sizes[axis])), 0, 0, 1, value=1.0)
    return b.reshape(b.narrow(rows, 0, 1, 1), sizes)


def with_zero_terms(b: Builder, x: Value, count: int) -> Value:
    """Append `count` zeros along axis 2 of a tensor of the shape [before, 1, length, after]."""
    before, _, length, after = x.shape
    if not count or not isinstance(after, int):
        return b.pad_axis(x, 2, 0, count)
    # Padding copies the last axis a row at a time, which is slow if the rows are short.
    rows = b.pad_axis(_reshaped(b, x, before, length * after), 1, 0, count * after)
    return b.reshape(rows, (before, 1, length + count, after))


def _runs(x: Value, axes: Sequence[int]) -> list[range]:
    """Group the axes that are summed together: adjacent static axes, or one dynamic axis."""
    runs: list[range] = []
    for axis in axes:
        is_joined = axis - 1 in axes and all(
            isinstance(n, int) for n in x.shape[axis - 1 : axis + 1]
        )
        runs.append(range(runs.pop().start if is_joined else axis, axis + 1))
    return runs


def _reshaped(b: Builder, x: Value, *shape: Dim) -> Value:
    """Reshape `x`, merging with the reshape that made it, since a delegate may copy for each."""
    earlier = x.made_by(ops.reshape)
    return b.reshape(earlier.inputs[0] if earlier else x, shape)


def _static_sum(b: Builder, x: Value) -> Value:
    """Sum [before, 1, length, after] over its static length."""
    before, _, length, after = x.shape
    assert isinstance(length, int)
    if length > _BLOCK:
        # The first level reads all of the data. It adds long slices to each other, which kernels
        # do a vector at a time, and takes half as many where that saves a padded copy.
        slices = _BLOCK // 2 if length % _BLOCK == _BLOCK // 2 else _BLOCK
        x, length = with_zero_terms(b, x, -length % slices), -(-length // slices)
        x = b.sum(_reshaped(b, x, before, 1, slices, length * after), axes=[2])
    while length > _BLOCK:
        # Adding neighbours keeps a count of ones exact up to the last level, even beyond 2**24.
        x = with_zero_terms(b, _reshaped(b, x, before, 1, length, after), -length % _BLOCK)
        length = -(-length // _BLOCK)
        x = b.sum(_reshaped(b, x, before * length, 1, _BLOCK, after), axes=[2])
    return b.sum(_reshaped(b, x, before, 1, length, after), axes=[2])


def _dynamic_sum(b: Builder, x: Value) -> Value:
    """Sum [before, 1, length, after] over its dynamic length.

    Each level is an average pool. Static padding completes the last window, and the pool drops any
    padding that is left over, so the amount of padding does not depend on the length.
    """
    scale = 1
    if dims.lower(x.shape[2]) == 0:
        x = with_zero_terms(b, x, 1)
    while (most := dims.upper(x.shape[2])) > 1:
        block = min(_BLOCK, 1 << (most - 1).bit_length())
        padded = with_zero_terms(b, x, block - 1)
        x = b.avg_pool(padded, window=(1, block), stride=(1, block), padding=_UNPADDED)
        scale *= block
    return b.mul(b.reshape(x, with_size(x.shape, 2, 1)), float(scale))
