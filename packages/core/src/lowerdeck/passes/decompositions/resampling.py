"""Decompositions of `resample`: into lookups for floats, and a matrix product for quantization."""

import torch

from lowerdeck.ir import Builder, Node, Value, dims, ops
from lowerdeck.ir.ops.resampling import linear_taps
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite


def sum_weighted_taps(b: Builder, node: Node, taken: Value) -> Value:
    """Compute a `resample` node's result from the elements that it reads.

    `taken` holds those elements as [before, results, taps, after].
    """
    weights = node.inputs[2]
    terms = b.mul(b.cast(taken, weights.dtype), b.unsqueeze(weights, 2))
    sums = b.sum(terms, axes=[2])
    if node.attrs.averages:
        sums = b.div(sums, b.unsqueeze(b.sum(weights, axes=[1]), 2))
    return b.cast(b.squeeze(sums, 2), taken.dtype)


@only_in_float
@rewrite(ops.resample)
def resample_by_lookup(b: Builder, node: Node) -> Replacement:
    """Compute a float `resample` as a lookup of each result's elements, and their weighted sum."""
    (x, indices, _), axis = node.inputs, node.attrs.axis
    before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    taken = b.take(b.reshape(x, (before, x.shape[axis], after)), indices, axis=1)
    return b.reshape(sum_weighted_taps(b, node, taken), node.output.shape)


@rewrite(ops.resample)
def resample_by_matrix(b: Builder, node: Node) -> Replacement:
    """Compute a quantized `resample` as a `linear` along its axis.

    This would be wrong for floats, where the matrix's zeros turn one infinity into NaN along the
    whole axis.
    """
    (x, indices, weights), axis, last = node.inputs, node.attrs.axis, node.output.rank - 1
    assert indices.data is not None
    assert weights.data is not None
    matrix = torch.zeros(len(indices.data), x.type.max_shape[axis], dtype=weights.dtype)
    matrix.scatter_add_(1, indices.data, weights.data)
    if node.attrs.averages:
        matrix /= matrix.sum(1, keepdim=True)
    product = b.linear(b.swap_axes(x, axis, last), b.constant(matrix, x.dtype))
    return b.swap_axes(product, axis, last)


@only_in_float
@rewrite(ops.resize_bilinear)
def resize_axis_by_axis(b: Builder, node: Node) -> Replacement:
    """Decompose a float resize between static sizes into a `resample` along each axis."""
    (x,), dtype = node.inputs, torch.promote_types(node.output.dtype, torch.float32)
    x = b.cast(x, dtype)
    for axis in (1, 2):
        old, new = x.shape[axis], node.output.shape[axis]
        if not isinstance(old, int) or not isinstance(new, int):
            return None
        # Import gives a signal a height of 1, along which PyTorch does not interpolate.
        if (axis, old, new) != (1, 1, 1):
            taps = linear_taps(old, new, node.attrs.align_corners, None, dtype)
            x = b.resample(x, *map(b.constant, taps), axis=axis, averages=False)
    return b.cast(x, node.output.dtype)
