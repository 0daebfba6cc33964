"""Sums and means, as XNNPACK's linear layers and average pools."""

import torch

from lowerdeck.ir import Builder, Node, dims, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck_xnnpack.decompositions.reductions import as_image

_LONGEST_LINEAR_ROW = 16384


@rewrite(ops.sum, ops.mean)
def reduce_rows_by_linear(b: Builder, node: Node) -> Replacement:
    """Over several rows of a static, moderate length it is a `linear` with constant weights.

    That is up to three times as fast as a pool of one channel. But the runtime pads the weights
    to a whole tile of outputs, and one row, or a very long one, does not repay reading them.
    """
    (x,), first, result = node.inputs, node.attrs.axes[0], node.output
    length = dims.product(x.shape[first:])
    is_by_rows = x.dtype == torch.float32 and all(size == 1 for size in result.shape[first:])
    if not is_by_rows or result.type.max_elements == 1:
        return None
    if not isinstance(length, int) or not 0 < length <= _LONGEST_LINEAR_ROW:
        return None
    weights = torch.full((1, length), 1.0 if node.op is ops.sum else 1 / length, dtype=x.dtype)
    return b.reshape(b.linear(b.flatten(x, first), b.constant(weights)), result.shape)


@rewrite(ops.mean)
def mean_by_pool(b: Builder, node: Node) -> Replacement:
    """Otherwise it is a global average pool."""
    return b.reshape(b.mean(as_image(b, node), axes=(1, 2)), node.output.shape)


@rewrite(ops.sum)
def sum_by_pool_or_matmul(b: Builder, node: Node) -> Replacement:
    """Otherwise it is a global average pool times the count, or if dynamic, a product with ones.

    The count is padded to a power of two, so that a sum of whole numbers stays exact.
    """
    if node.output.dtype != torch.float32:
        return None
    image = as_image(b, node)
    count, channels = image.shape[2:]
    if isinstance(count, int):
        padded = 1 << (count - 1).bit_length()
        total = b.mul(b.mean(b.pad_axis(image, 2, 0, padded - count), axes=(1, 2)), padded)
    elif channels == 1:
        total = b.matmul(
            b.squeeze(image, 1, 3), b.full((1, count), 1, image.dtype), transpose_b=True
        )
    else:
        total = b.matmul(b.full((1, count), 1, image.dtype), image)
    return b.reshape(total, node.output.shape)
