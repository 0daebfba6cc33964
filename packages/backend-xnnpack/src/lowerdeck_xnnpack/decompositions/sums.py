"""Rewrites sums and means as XNNPACK's linear layers and average pools.

Long sums are left to core's pass `split-sums`, and the short sums that it makes are rewritten here.
"""

import torch

from lowerdeck.ir import Builder, Node, Precision, Value, dims, ops
from lowerdeck.passes import Replacement, is_long_sum, needs_division, rewrite, with_zero_terms
from lowerdeck_xnnpack.decompositions.reductions import as_image


@rewrite(ops.sum, ops.mean)
def reduce_rows_by_linear(b: Builder, node: Node) -> Replacement:
    """Sum or average several short rows of static length as a `linear` with constant weights.

    That is up to three times as fast as a pool of one channel. A single row is excluded: the
    runtime pads the weights to a whole tile of outputs, and one row is not worth reading those.
    """
    (x,), first, result = node.inputs, node.attrs.axes[0], node.output
    length = dims.product(x.shape[first:])
    is_by_rows = x.dtype == torch.float32 and all(size == 1 for size in result.shape[first:])
    if not is_by_rows or result.type.max_elements == 1:
        return None
    if not isinstance(length, int) or not length or is_long_sum(node):
        return None
    is_divided = node.op is ops.mean and needs_division(node)
    weight = 1.0 if node.op is ops.sum or is_divided else 1 / length
    rows = b.flatten(x, first)
    # The layer must not be quantized: inside a norm, for example, 8 bits would ruin the result.
    b.precision |= Precision.FLOAT32
    totals = b.linear(rows, b.constant(torch.full((1, length), weight), x.dtype))
    return b.reshape(b.div(totals, float(length)) if is_divided else totals, result.shape)


@rewrite(ops.mean)
def mean_by_pool(b: Builder, node: Node) -> Replacement:
    """Compute a mean as a global average pool."""
    if len(node.attrs.axes) > 1 and not node.inputs[0].type.is_static and is_long_sum(node):
        # `split-sums` gives a faster result if these axes are not merged first.
        return None
    return b.reshape(b.mean(as_image(b, node), axes=(1, 2)), node.output.shape)


@rewrite(ops.sum)
def sum_by_pool_or_matmul(b: Builder, node: Node) -> Replacement:
    """Compute a sum as a global average pool times the count, or if the count is dynamic, as a
    matrix product with ones.
    """
    if node.output.dtype != torch.float32 or is_long_sum(node):
        return None
    image = as_image(b, node)
    count, channels = image.shape[2:]
    if isinstance(count, int):
        total = b.mul(*padded_mean(b, image))
    elif channels == 1:
        total = b.matmul(
            b.squeeze(image, 1, 3), b.full((1, count), 1, image.dtype), transpose_b=True
        )
    else:
        total = b.matmul(b.full((1, count), 1, image.dtype), image)
    return b.reshape(total, node.output.shape)


def padded_mean(b: Builder, image: Value) -> tuple[Value, int]:
    """Pad an image's static width with zeros to a power of two. Return the mean and that width.

    The pool multiplies by the reciprocal of its count, which is exact only for a power of two.
    """
    count = image.type.max_shape[2]
    padded = 1 << (count - 1).bit_length()
    return b.mean(with_zero_terms(b, image, padded - count), axes=(1, 2)), padded
