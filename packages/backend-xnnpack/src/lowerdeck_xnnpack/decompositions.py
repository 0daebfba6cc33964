"""Stand-ins for what XNNPACK lacks, made of nodes that it has."""

import torch

from lowerdeck.ir import Builder, Node, Value, dims, ops
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck_xnnpack.operators import argmax_pool

_HIDING_FILL = -1e4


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
    """Over the last axes, if static, it is a `linear` with constant weights."""
    (x,), axes = node.inputs, node.attrs.axes
    length = dims.product(x.shape[axes[0] :])
    if (
        not isinstance(length, int)
        or not length
        or any(size != 1 for size in node.output.shape[axes[0] :])
    ):
        return None
    weights = torch.full((1, length), 1.0 if node.op is ops.sum else 1 / length).to(x.dtype)
    return (
        b.reshape(b.linear(b.flatten(x, axes[0]), b.constant(weights)), node.output.shape)
        if x.dtype == torch.float32
        else None
    )


@rewrite(ops.sum, ops.mean)
def reduce_by_average_pool(b: Builder, node: Node) -> Replacement:
    """Over other axes it is a global average pool, times the count for a sum."""
    if node.output.dtype != torch.float32:
        return None
    image = _as_image(b, node)
    mean = b.mean(image, axes=(1, 2))
    return b.reshape(b.mul(mean, image.shape[2]) if node.op is ops.sum else mean, node.output.shape)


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


@rewrite(ops.where)
def hide_by_limits(b: Builder, node: Node) -> Replacement:
    """Filling with a very negative number, under a smaller mask, is a minimum and a maximum."""
    condition, chosen, other = node.inputs
    for fill, x, is_chosen in ((uniform(chosen), other, True), (uniform(other), chosen, False)):
        if (
            fill is None
            or fill > _HIDING_FILL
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
