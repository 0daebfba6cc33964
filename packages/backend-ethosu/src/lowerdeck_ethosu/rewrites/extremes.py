"""Maxima, minima and their indices, at any depth, on any axis and on any integers."""

import functools

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer import Fixed, rescale

_KEYS = 1 << 15
"""How many positions an int16 tells apart."""


def _signed(b: Builder, x: Value) -> Value:
    """Numbers in the same order."""
    return rescale(b, x, 1.0, torch.int8, input_zero_point=128) if x.dtype == torch.uint8 else x


def _plain(b: Builder, x: Value) -> Fixed:
    return Fixed(b, x, 1.0, -torch.iinfo(x.dtype).min)


@rewrite(ops.amax, ops.amin, ops.argmax, ops.argmin)
def unsigned_as_signed(b: Builder, node: Node) -> Replacement:
    """On uint8 it is done in int8, with 128 taken off."""
    (x,) = node.inputs
    if x.dtype != torch.uint8:
        return None
    result = b.like(node, _signed(b, x))
    is_index = result.dtype == torch.int64
    return result if is_index else rescale(b, result, 1.0, torch.uint8, output_zero_point=128)


def _mirrored(b: Builder, x: Value) -> Value:
    """-1 - x, which unlike -x cannot overflow."""
    if x.dtype == torch.int8:
        return b.table(x, b.constant(torch.arange(127, -129, -1), torch.int8))
    return rescale(b, b.sub(-1, _plain(b, x).in_int32().value), 1.0, x.dtype)


@rewrite(ops.amin, ops.argmin)
def narrow_minimum_by_maximum(b: Builder, node: Node) -> Replacement:
    """On int8 and int16 it is found as the maximum of -1 - x."""
    (x,), axes = node.inputs, node.attrs.axes
    if x.dtype not in ops.SUM_TYPES:
        return None
    if node.op is ops.argmin:
        return b.argmax(_mirrored(b, x), axes=axes)
    return _mirrored(b, b.amax(_mirrored(b, x), axes=axes))


@rewrite(ops.argmax)
def argmax_by_keys(b: Builder, node: Node) -> Replacement:
    """On int8 and int16, each maximum becomes a count down to the end, and the largest one wins.

    Every other element becomes negative. That takes two maxima and three passes over the data.
    """
    (x,), (axis,) = node.inputs, node.attrs.axes
    if x.dtype not in ops.SUM_TYPES:
        return None
    depth = x.type.max_shape[axis]
    gaps = _plain(b, x) - _plain(b, b.amax(x, axes=[axis]))
    penalties = rescale(b, gaps.at(1.0, torch.int8).value, _KEYS, torch.int16)

    def first_maximum(start: int) -> Value:
        """Among the next positions, or a number past all positions if they hold no maximum."""
        count = min(_KEYS, depth - start)
        countdown = torch.arange(count - 1, -1, -1).reshape(count, *[1] * (x.rank - 1 - axis))
        part = _plain(b, b.narrow(penalties, axis, start, count)).in_int32().value
        keys = rescale(b, b.add(part, b.constant(countdown, torch.int32)), 1.0, torch.int16)
        best = _plain(b, b.amax(keys, axes=[axis])).in_int32().value
        index = b.sub(start + count - 1, best)
        return index if count == depth else b.sub(index, b.mul(b.clamp(best, -1, 0), depth))

    return b.cast(
        functools.reduce(b.minimum, map(first_maximum, range(0, depth, _KEYS))), torch.int64
    )


@rewrite(ops.amax, ops.amin)
def wide_extreme_by_halves(b: Builder, node: Node) -> Replacement:
    """On int32 and int64, one half is compared with the other until one element is left."""
    (x,), (axis, *others) = node.inputs, node.attrs.axes
    if others or x.dtype not in (torch.int32, torch.int64):
        return None
    better = b.maximum if node.op is ops.amax else b.minimum
    while (length := x.type.max_shape[axis]) > 1:
        half = (length + 1) // 2
        x = better(b.narrow(x, axis, 0, half), b.narrow(x, axis, length - half, half))
    return x
