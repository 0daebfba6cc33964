"""Stand-ins for what XNNPACK lacks, made of nodes that it has."""

import math

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, dims, ops
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck_xnnpack.operators import argmax_pool

_HIDING_FILL = -1e4
_LONGEST_LINEAR_ROW = 16384


def _as_image(b: Builder, node: Node) -> Value:
    """The input as [kept, 1, reduced, kept], transposed only if the reduced axes lie apart."""
    (x,), axes = node.inputs, node.attrs.axes
    first, last = axes[0], axes[-1]
    between = [axis for axis in range(first, last) if axis not in axes]
    x = b.transpose(x, [*range(first), *between, *axes, *range(last + 1, x.rank)])
    start = last + 1 - len(axes)
    before, reduced, after = map(
        dims.product, (x.shape[:start], x.shape[start : last + 1], x.shape[last + 1 :])
    )
    return b.reshape(x, (before, 1, reduced, after))


@rewrite(ops.sum, ops.mean, ops.amax, ops.amin)
def reduce_nothing(b: Builder, node: Node) -> Replacement:
    """Over axes of size 1 it is the input."""
    return node.inputs[0] if node.inputs[0].shape == node.output.shape else None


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
    return b.reshape(b.mean(_as_image(b, node), axes=(1, 2)), node.output.shape)


@rewrite(ops.sum)
def sum_by_pool_or_matmul(b: Builder, node: Node) -> Replacement:
    """Otherwise it is a global average pool times the count, or if dynamic, a product with ones.

    The count is padded to a power of two, so that a sum of whole numbers stays exact.
    """
    if node.output.dtype != torch.float32:
        return None
    image = _as_image(b, node)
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


@rewrite(ops.amax)
def amax_by_pool(b: Builder, node: Node) -> Replacement:
    """Over static axes it is a max pool."""
    image = _as_image(b, node)
    if not isinstance(image.shape[2], int):
        return None
    window = (1, image.shape[2])
    peaks = b.max_pool(
        image, window=window, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)
    )
    return b.reshape(peaks, node.output.shape)


@rewrite(ops.argmax)
def argmax_by_pool(b: Builder, node: Node) -> Replacement:
    """It is an `argmax_pool`, on the input reshaped so that the axis is an image's width."""
    result = node.output
    if node.inputs[0].shape == result.shape:
        return b.full(result.shape, 0, result.dtype)
    return b.reshape(b.emit(argmax_pool, [_as_image(b, node)])[1], result.shape)


@rewrite(ops.rsqrt)
def rsqrt_by_division(b: Builder, node: Node) -> Replacement:
    """One over the square root, which is right at zero too."""
    return b.div(1.0, b.sqrt(node.inputs[0]))


@rewrite(ops.broadcast)
def broadcast_by_mul(b: Builder, node: Node) -> Replacement:
    """To static sizes it is a product with ones."""
    (x,) = node.inputs
    grown = [1 if old == new else new for old, new in zip(x.shape, node.output.shape, strict=True)]
    for axis, size in enumerate(grown):
        if not isinstance(size, int):
            return None
        if size != 1:
            x = b.mul(x, b.constant(torch.ones(size, *[1] * (x.rank - 1 - axis)), x.dtype))
    return x


@rewrite(ops.take)
def take_rows_and_scales(b: Builder, node: Node) -> Replacement:
    """From a table with a scale for each row, integers and scales are looked up apart."""
    table, indices = node.inputs
    quant = table.quant
    if table.data is None or not quant or quant.block or quant.zero_point:
        return None
    if not quant.axis == node.attrs.axis == 0 or table.rank != 2:
        return None
    # To the user, the pieces are still the one lookup.
    b.origin = node.origin
    steps = Value.constant(table.data, table.name, Quantization(quant.dtype))
    rows = b.dequantize(b.take(steps, indices, axis=0))
    return b.mul(rows, b.take(b.constant(quant.scales[:, None]), indices, axis=0))


@rewrite(ops.where)
def hide_by_limits(b: Builder, node: Node) -> Replacement:
    """Filling under a constant mask, or with a very negative number under a smaller mask, is a
    minimum and a maximum.
    """
    condition, chosen, other = node.inputs
    for fill, x, is_chosen in ((uniform(chosen), other, True), (uniform(other), chosen, False)):
        if (
            fill is None
            or not (fill <= _HIDING_FILL or (condition.is_constant and math.isfinite(fill)))
            or x.dtype != torch.float32
            or x.shape != node.output.shape
        ):
            continue

        def limit(elsewhere: float, fill: float = fill, is_chosen: bool = is_chosen) -> Value:
            sides = [b.tensor(number, torch.float32) for number in (fill, elsewhere)]
            return b.where(condition, *(sides if is_chosen else sides[::-1]))

        capped = b.minimum(x, limit(torch.inf))
        return capped if fill == -torch.inf else b.maximum(capped, limit(-torch.inf))
    return None
