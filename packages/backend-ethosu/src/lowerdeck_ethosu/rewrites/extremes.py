"""Rewrites of maxima, minima and their indices, for any length, axis and integer type."""

import functools

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer import Fixed, rescale, reverse_order

_KEYS = 1 << 15
"""The number of non-negative int16 values, and so of the positions that one maximum can rank."""


def _as_fixed(b: Builder, x: Value) -> Fixed:
    return Fixed(b, x, 1.0, -torch.iinfo(x.dtype).min)


@rewrite(ops.amax, ops.amin, ops.argmax, ops.argmin)
def unsigned_as_signed(b: Builder, node: Node) -> Replacement:
    """Reduce uint8 data as int8, after subtracting 128, which keeps the order."""
    (x,) = node.inputs
    if x.dtype != torch.uint8:
        return None
    result = b.like(node, rescale(b, x, 1.0, torch.int8, input_zero_point=128))
    is_index = result.dtype == torch.int64
    return result if is_index else rescale(b, result, 1.0, torch.uint8, output_zero_point=128)


@rewrite(ops.amin, ops.argmin)
def minimum_by_maximum(b: Builder, node: Node) -> Replacement:
    """Find the minimum of int8 or int16 data through the maximum of -1 - x."""
    (x,), axes = node.inputs, node.attrs.axes
    if x.dtype not in ops.SUM_TYPES:
        return None
    if node.op is ops.argmin:
        return b.argmax(reverse_order(b, x), axes=axes)
    return reverse_order(b, b.amax(reverse_order(b, x), axes=axes))


@rewrite(ops.argmax)
def argmax_by_keys(b: Builder, node: Node) -> Replacement:
    """Compute `argmax` of int8 or int16 data with two `amax`: one finds the maximum, and one the
    first position that holds it.

    For the second, an element that equals the maximum gets its distance from the end as its key,
    and every other element a negative key.
    """
    (x,), (axis,) = node.inputs, node.attrs.axes
    if x.dtype not in ops.SUM_TYPES:
        return None
    depth = x.type.max_shape[axis]
    gaps = _as_fixed(b, x) - _as_fixed(b, b.amax(x, axes=[axis]))
    penalties = rescale(b, gaps.at(1.0, torch.int8).value, _KEYS, torch.int16)

    def first_maximum(start: int) -> Value:
        """Return the first maximum's index in one chunk, or one out of range if it has none."""
        count = min(_KEYS, depth - start)
        countdown = torch.arange(count - 1, -1, -1).reshape(count, *[1] * (x.rank - 1 - axis))
        part = _as_fixed(b, b.narrow(penalties, axis, start, count)).in_int32().value
        keys = rescale(b, b.add(part, b.constant(countdown, torch.int32)), 1.0, torch.int16)
        best = _as_fixed(b, b.amax(keys, axes=[axis])).in_int32().value
        index = b.sub(start + count - 1, best)
        return index if count == depth else b.sub(index, b.mul(b.clamp(best, -1, 0), depth))

    return b.cast(
        functools.reduce(b.minimum, map(first_maximum, range(0, depth, _KEYS))), torch.int64
    )


@rewrite(ops.amax, ops.amin)
def int32_extreme_by_halves(b: Builder, node: Node) -> Replacement:
    """Find the maximum or minimum of int32 or int64 data by comparing the two halves of the axis
    elementwise, until one element is left.
    """
    (x,), (axis, *others) = node.inputs, node.attrs.axes
    if others or x.dtype not in (torch.int32, torch.int64):
        return None
    better = b.maximum if node.op is ops.amax else b.minimum
    while (length := x.type.max_shape[axis]) > 1:
        half = (length + 1) // 2
        x = better(b.narrow(x, axis, 0, half), b.narrow(x, axis, length - half, half))
    return x
