"""Maxima and their indices as XNNPACK's pools, and masks as its minimum and maximum."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck_xnnpack.decompositions.reductions import as_image
from lowerdeck_xnnpack.operators import argmax_pool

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
