"""Builds a long sum as a tree of short ones, whose error grows only with the tree's height."""

from collections.abc import Iterator, Sequence

from lowerdeck.ir import Builder, Dim, Value, dims, ops, with_size

_BLOCK = 16
"""The terms of each short sum. A power of two, so that dividing by it is exact."""
_UNPADDED = ((0, 0), (0, 0))


def sum_by_tree(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over some axes, which stay with size 1."""
    for run in _adjacent_runs(axes):
        before, length, after = map(
            dims.product, (x.shape[: run.start], x.shape[run.start : run.stop], x.shape[run.stop :])
        )
        if length != 1:
            add_up = _static_sum if isinstance(length, int) else _dynamic_sum
            total = add_up(b, _reshaped(b, x, before, 1, length, after))
            x = _reshaped(b, total, *(1 if a in run else size for a, size in enumerate(x.shape)))
    return x


def mean_by_tree(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over some axes, divided by the number of its terms."""
    count = dims.product(x.shape[axis] for axis in axes)
    divisor = count if isinstance(count, int) else sum_by_tree(b, ones_along(b, x, axes), axes)
    return b.div(sum_by_tree(b, x, axes), divisor)


def ones_along(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Ones, with the sizes of `x` along `axes` and size 1 along the other axes.

    They are padding beside a slice of `x`. That way they follow its dynamic sizes even inside a
    delegate, which cannot read a size as a number.
    """
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    if tuple(sizes) != x.shape:
        x = b.slice(x, starts=[0] * x.rank, sizes=sizes, steps=[1] * x.rank)
    if 1 not in sizes:
        x = b.unsqueeze(x, x.rank)
    spare = max(axis for axis, size in enumerate(x.shape) if size == 1)
    return b.reshape(b.narrow(b.pad_axis(x, spare, 0, 1, value=1.0), spare, 1, 1), sizes)


def _adjacent_runs(axes: Sequence[int]) -> Iterator[range]:
    starts = [axis for axis in axes if axis - 1 not in axes]
    stops = [axis + 1 for axis in axes if axis + 1 not in axes]
    return map(range, starts, stops)


def _reshaped(b: Builder, x: Value, *shape: Dim) -> Value:
    """One reshape in place of two, since a delegate may copy for each."""
    earlier = x.made_by(ops.reshape)
    return b.reshape(earlier.inputs[0] if earlier else x, shape)


def _static_sum(b: Builder, x: Value) -> Value:
    """Sum [before, 1, length, after] over its static length."""
    before, _, length, after = x.shape
    assert isinstance(length, int)
    if length > _BLOCK:
        # The first level reads all of the data. It adds long slices to each other, which kernels
        # do a vector at a time, and takes fewer of them where that saves a padded copy.
        slices = _BLOCK // 2 if length % _BLOCK == _BLOCK // 2 else _BLOCK
        x, length = b.pad_axis(x, 2, 0, -length % slices), -(-length // slices)
        x = b.sum(_reshaped(b, x, before, 1, slices, length * after), axes=[2])
    while length > _BLOCK:
        # Adding neighbours keeps a count of ones exact up to the last level, even beyond 2**24.
        x = b.pad_axis(_reshaped(b, x, before, 1, length, after), 2, 0, -length % _BLOCK)
        length = -(-length // _BLOCK)
        x = b.sum(_reshaped(b, x, before * length, 1, _BLOCK, after), axes=[2])
    return b.sum(_reshaped(b, x, before, 1, length, after), axes=[2])


def _dynamic_sum(b: Builder, x: Value) -> Value:
    """Sum [before, 1, length, after] over its dynamic length.

    Each level is an average pool. Static padding completes the last window, and the pool drops
    what is left of it, so no amount depends on the length.
    """
    scale = 1
    if dims.lower(x.shape[2]) == 0:
        x = b.pad_axis(x, 2, 0, 1)
    while (most := dims.upper(x.shape[2])) > 1:
        block = min(_BLOCK, 1 << (most - 1).bit_length())
        padded = b.pad_axis(x, 2, 0, block - 1)
        x = b.avg_pool(padded, window=(1, block), stride=(1, block), padding=_UNPADDED)
        scale *= block
    return b.mul(b.reshape(x, with_size(x.shape, 2, 1)), float(scale))
