"""Splits matrix products over a long inner axis into sums of products over blocks of that axis."""

import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Value, dims, ops, with_size
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.sums.limits import MOST_TERMS_IN_LAYER, is_plain_float32

MOST_CANCELLING_TERMS = 1 << 16
"""The longest sum of terms of both signs, whose running total and rounding errors stay small."""
_SHORTEST_BLOCK = 256
_MOST_AXES = 5
"""The highest rank to split: the blocks add an axis, and most targets allow six."""


@rewrite(ops.matmul)
def long_matmul_in_blocks(b: Builder, node: Node) -> Replacement:
    """Compute a matrix product over a long inner axis as a sum of products of blocks."""
    left, right = node.inputs
    if not _is_long(node) or left.rank > _MOST_AXES:
        return None
    return _product_in_blocks(b, left, right, node.attrs.transpose_b)


@rewrite(ops.linear, ops.conv)
def long_layer_in_blocks(b: Builder, node: Node) -> Replacement:
    """Compute a `linear` over many input features as a sum of products of blocks.

    A pointwise convolution is split too, since some targets rewrite `linear` as one.
    """
    x, weight, bias = node.inputs
    if not _is_long(node) or (node.op is ops.conv and not _is_pointwise(node)):
        return None
    rows, filters = b.flatten(x, 0, x.rank - 1), b.flatten(weight, 1)
    product = b.reshape(_product_in_blocks(b, rows, filters, transpose_b=True), node.output.shape)
    return product if uniform(bias) == 0 else b.add(product, bias)


def _is_pointwise(conv: Node) -> bool:
    attrs = conv.attrs
    is_dense = attrs.groups == 1 and not any(map(any, attrs.padding))
    return is_dense and {*conv.inputs[1].shape[1:-1], *attrs.stride} == {1}


def _is_long(node: Node) -> bool:
    left, right = node.inputs[:2]
    depth = dims.upper(left.shape[-1])
    if depth <= MOST_TERMS_IN_LAYER or not is_plain_float32(node):
        return False
    # Trained weights and the values of attention have both signs.
    is_trained = any(x.data is not None and x.data.min() < 0 < x.data.max() for x in (left, right))
    is_attention = left.before_reshapes().made_by(ops.softmax) is not None
    # Blocks of a dynamic axis need padding that a delegate cannot do, so its limit is higher too.
    is_dynamic = not isinstance(left.shape[-1], int) and 1 not in node.output.shape[-2:]
    return depth > MOST_CANCELLING_TERMS or not (is_trained or is_attention or is_dynamic)


def _product_in_blocks(b: Builder, left: Value, right: Value, transpose_b: bool) -> Value:
    last = left.rank - 1
    depth_axis, column_axis = (last, last - 1) if transpose_b else (last - 1, last)
    (rows, depth), columns = left.shape[-2:], right.shape[column_axis]
    if columns == 1:
        vector = b.reshape(right, (*right.shape[:-2], 1, depth))
        return b.sum(b.mul(left, vector), axes=[last])
    if rows == 1 and not isinstance(depth, int):
        # Unlike blocks, this needs no padding by a dynamic amount.
        vector = left if transpose_b else b.reshape(left, (*left.shape[:-2], depth, 1))
        totals = b.sum(b.mul(vector, right), axes=[depth_axis])
        return b.reshape(totals, (*totals.shape[:-2], 1, columns))

    # With blocks this long, their products take no more memory than the larger operand.
    shorter_side = min(dims.upper(rows), dims.upper(columns))
    block = min(max(shorter_side, _SHORTEST_BLOCK), MOST_TERMS_IN_LAYER)
    products = b.matmul(
        _in_blocks(b, left, last, block), _in_blocks(b, right, depth_axis, block), transpose_b
    )
    return b.squeeze(b.sum(products, axes=[last - 1]), last - 1)


def _in_blocks(b: Builder, x: Value, axis: int, block: int) -> Value:
    """Split one of the last two axes into blocks, along a new batch axis just before those two."""
    count = (x.shape[axis] + block - 1) // block
    filling = count * block - x.shape[axis]
    if x.data is not None and isinstance(filling, int):
        # The constant is padded here, since the builder folds nothing that enlarges a large one.
        x = Value.constant(F.pad(x.data, (0, 0) * (x.rank - 1 - axis) + (0, filling)), x.name)
    else:
        padding = [(0, filling if each == axis else 0) for each in range(x.rank)]
        x = b.apply(ops.pad, x, padding=padding, value=0) if filling else x
    blocks = b.reshape(x, with_size(x.shape, axis, count, block))
    return b.swap_axes(blocks, axis - 1, axis) if axis == x.rank - 1 else blocks
