"""Decompositions of products and running extremes into log2(n) elementwise steps."""

from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Value
from lowerdeck.ir.ops.aten_call import aten_name
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.rewriting import Replacement

Join = Callable[[Value, Value], Value]


def product(b: Builder, x: Value, axis: int) -> Value:
    """Multiply the elements along a static axis, which stays with size 1."""
    while (length := x.type.max_shape[axis]) > 1:
        half = length // 2
        paired = b.mul(b.narrow(x, axis, 0, half), b.narrow(x, axis, half, half))
        x = b.concat(paired, b.narrow(x, axis, 2 * half, length % 2), axis=axis)
    return x


def _running(b: Builder, join: Join, x: Value, axis: int) -> Value:
    """Compute a prefix scan, by joining `x` with itself shifted by 1, 2, 4 and so on."""
    length = x.type.max_shape[axis]
    for step in range((length - 1).bit_length()):
        shift = 1 << step
        joined = join(*(b.narrow(x, axis, start, length - shift) for start in (0, shift)))
        x = b.concat(b.narrow(x, axis, 0, shift), joined, axis=axis)
    return x


@rewrite_call("prod")
def prod_by_halving(b: Builder, node: Node, x: Value, *options: object) -> Replacement:
    """Compute `prod` by multiplying the two halves of its axis until one element is left."""
    result, axis = node.output, options[0]
    if result.dtype == torch.bool or result.dtype.is_complex or 0 in x.shape:
        return None
    if not (isinstance(axis, int) and x.rank):
        x, axis = b.flatten(x), 0
    return b.reshape(product(b, b.cast(x, result.dtype), axis % x.rank), result.shape)


@rewrite_call("cumprod")
def cumprod_by_doubling(b: Builder, node: Node, x: Value, axis: int, dtype: object) -> Replacement:
    """Compute `cumprod` by multiplying the input with itself shifted by 1, 2, 4 and so on."""
    x = b.cast(x, node.output.dtype)
    return _running(b, b.mul, x, axis % x.rank) if x.rank else x


@rewrite_call("cummax", "cummin")
def running_extreme_by_doubling(b: Builder, node: Node, x: Value, axis: int) -> Replacement:
    """Compute `cummax` or `cummin` by comparing the input with itself shifted by 1, 2, 4 and so on.
    Each index is the last position that held the extreme.
    """
    if not x.rank:
        return x, b.constant(0)
    axis %= x.rank
    join = b.maximum if aten_name(node.attrs.overload) == "cummax" else b.minimum
    extremes = _running(b, join, x, axis)
    is_new = b.logical_or(b.equal(x, extremes), b.not_equal(x, x))
    positions = b.reshape(b.iota(size=x.shape[axis]), (x.shape[axis], *[1] * (x.rank - 1 - axis)))
    return extremes, _running(b, b.maximum, b.where(is_new, positions, 0), axis)
