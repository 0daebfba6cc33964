"""Maxima and their indices as XNNPACK's pools, and masks as its PReLU."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform, value_range
from lowerdeck_xnnpack.decompositions.reductions import as_image
from lowerdeck_xnnpack.operators import argmax_pool, fill_or_negate

_HIDING_FILL = -1e4


@rewrite(ops.amax)
def amax_by_pool(b: Builder, node: Node) -> Replacement:
    """Over static axes it is a max pool."""
    image = as_image(b, node)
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
    return b.reshape(b.emit(argmax_pool, [as_image(b, node)])[1], result.shape)


def _selector(b: Builder, condition: Value, size: float, is_chosen: bool) -> Value:
    """`size` where the condition is as `is_chosen` says, and -1 elsewhere."""
    less = condition.before_reshapes().made_by(ops.less)
    if less and is_chosen and size == math.inf and all(map(_is_position, less.inputs)):
        # A causal mask of dynamic size is computed in the delegate: twice the largest overflows.
        low, high = (b.cast(x, torch.float32) for x in less.inputs)
        largest = b.mul(b.clamp(b.sub(high, low), 0.0, 1.0), torch.finfo(torch.float32).max)
        return b.reshape(b.sub(b.add(largest, largest), 1.0), condition.shape)
    sides = [b.tensor(number, torch.float32) for number in (size, -1.0)]
    return b.where(condition, *(sides if is_chosen else sides[::-1]))


def _is_position(x: Value) -> bool:
    """Whether it holds only integers that float32 holds exactly."""
    return not x.dtype.is_floating_point and max(map(abs, value_range(x))) <= 2**24


@rewrite(ops.where)
def fill_by_selector(b: Builder, node: Node) -> Replacement:
    """Filling under a constant mask, or with a very negative number under a smaller mask, is a
    `fill_or_negate` and a negation.
    """
    condition, chosen, other = node.inputs
    for fill, x, is_chosen in ((uniform(chosen), other, True), (uniform(other), chosen, False)):
        if (
            fill is None
            or not (fill <= _HIDING_FILL or condition.is_constant)
            or x.dtype != torch.float32
            or x.shape != node.output.shape
        ):
            continue
        selector = _selector(b, condition, abs(fill), is_chosen)
        if fill < 0:
            return b.neg(b.apply(fill_or_negate, selector, x))
        return b.apply(fill_or_negate, selector, b.neg(x))
    return None
