"""Rewrites broadcasts and lookups into operators that XNNPACK or the runtime's kernels run."""

import itertools

import torch

from lowerdeck.ir import Builder, Node, dims, ops
from lowerdeck.passes import Replacement, rewrite, sum_weighted_taps
from lowerdeck_xnnpack.operators import take_rows

_MOST_RUNS = 4096
"""Each slice is a node of the delegate. Beyond this many, the runtime's lookup is smaller."""
_LEAST_ROW = 64
"""With fewer adjacent elements than this in a slice, it is faster to transpose around slicing."""


@rewrite(ops.broadcast)
def broadcast_by_mul(b: Builder, node: Node) -> Replacement:
    """Broadcast to static sizes by multiplying with ones."""
    (x,) = node.inputs
    grown = [1 if old == new else new for old, new in zip(x.shape, node.output.shape, strict=True)]
    for axis, size in enumerate(grown):
        if not isinstance(size, int):
            return None
        if size != 1:
            x = b.mul(x, b.constant(torch.ones(size, *[1] * (x.rank - 1 - axis)), x.dtype))
    return x


@rewrite(ops.resample)
def resample_by_slices(b: Builder, node: Node) -> Replacement:
    """Resample as a weighted sum of slices of the input, if at most 4096 slices are needed."""
    (x, positions, _), axis = node.inputs, node.attrs.axis
    assert positions.data is not None
    listed = enumerate(positions.data.flatten().tolist())
    groups = (list(run) for _, run in itertools.groupby(listed, lambda item: item[1] - item[0]))
    runs = [(run[0][1], len(run)) for run in groups]
    if x.dtype != torch.float32 or not 1 < len(runs) <= _MOST_RUNS:
        return None
    before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    order = list(range(x.rank))
    if dims.upper(after) < _LEAST_ROW:
        order, before, after = [axis, *order[:axis], *order[axis + 1 :]], 1, before * after
    rows = b.reshape(b.transpose(x, order), (before, x.shape[axis], after))
    taken = b.reshape(b.apply(take_rows, rows, runs=runs), (before, *positions.shape, after))
    result = b.reshape(
        sum_weighted_taps(b, node, taken), (node.output.shape[each] for each in order)
    )
    return b.transpose(result, map(order.index, range(x.rank)))
