"""Rewrites maxima and their indices as XNNPACK's pools, and masked fills as its PReLU."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform, value_range
from lowerdeck_xnnpack.decompositions.reductions import as_image
from lowerdeck_xnnpack.operators import argmax_pool, fill_or_negate

_MASKING_FILL = -1e4
"""A fill value at or below this is taken to mask attention scores."""


@rewrite(ops.amax)
def amax_by_pool(b: Builder, node: Node) -> Replacement:
    """Compute a maximum over axes of static size as a max pool."""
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
    """Compute `argmax` as an `argmax_pool`, with the reduced axis as an image's width."""
    return b.reshape(b.emit(argmax_pool, [as_image(b, node)])[1], node.output.shape)


def _selector(b: Builder, condition: Value, size: float, is_chosen: bool) -> Value:
    """Return a tensor that is `size` where the condition equals `is_chosen`, and -1 elsewhere."""
    less = condition.before_reshapes().made_by(ops.less)
    if less and is_chosen and size == math.inf and all(map(_is_exact_in_float32, less.inputs)):
        # Compute a causal mask of dynamic size in the delegate. Doubling the largest float
        # overflows to the infinity that is needed.
        low, high = (b.cast(x, torch.float32) for x in less.inputs)
        largest = b.mul(b.clamp(b.sub(high, low), 0.0, 1.0), torch.finfo(torch.float32).max)
        return b.reshape(b.sub(b.add(largest, largest), 1.0), condition.shape)
    sides = [b.tensor(number, torch.float32) for number in (size, -1.0)]
    return b.where(condition, *(sides if is_chosen else sides[::-1]))


def _is_exact_in_float32(x: Value) -> bool:
    return not x.dtype.is_floating_point and max(map(abs, value_range(x))) <= 2**24


@rewrite(ops.where)
def fill_by_selector(b: Builder, node: Node) -> Replacement:
    """Compute a masked fill as a `fill_or_negate` and a negation, if the mask is constant or the
    fill is at most -10,000.
    """
    condition, chosen, other = node.inputs
    for fill, x, is_chosen in ((uniform(chosen), other, True), (uniform(other), chosen, False)):
        if (
            fill is None
            or not (fill <= _MASKING_FILL or condition.is_constant)
            or x.dtype != torch.float32
            or x.shape != node.output.shape
        ):
            continue
        selector = _selector(b, condition, abs(fill), is_chosen)
        if fill < 0:
            return b.neg(b.apply(fill_or_negate, selector, x))
        return b.apply(fill_or_negate, selector, b.neg(x))
    return None
