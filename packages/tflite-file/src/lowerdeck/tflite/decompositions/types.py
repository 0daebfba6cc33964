"""Rewrites that compute an operator in a type for which the runtime has a kernel."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes import Replacement, rewrite, value_range

_SMALL = (torch.bool, torch.uint8, torch.int8, torch.int16)
_INTEGERS = (torch.int32, torch.int64)
_LARGEST_EXACT_FLOAT = 2**24
_HALF_WORD = 1 << 16
_ON_DATA = (Trait.MOVEMENT, Trait.REDUCTION, ops.cumsum, ops.matmul, ops.max_pool)


def _data(node: Node) -> list[Value]:
    """Return a node's operands without its indices and its condition."""
    others = {ops.where: 0, ops.take: 1, ops.put: 1}
    return [x for position, x in enumerate(node.inputs) if position != others.get(node.op)]


def _has_plain_data(node: Node, dtypes: tuple[torch.dtype, ...]) -> bool:
    data = _data(node)
    return (
        bool(data)
        and node.op is not ops.cast
        and all(x.dtype in dtypes and not x.quant for x in data)
    )


def _computed_in(b: Builder, node: Node, dtype: torch.dtype) -> Value:
    data = _data(node)
    operands = (b.cast(x, dtype) if x in data else x for x in node.inputs)
    return b.cast(b.like(node, *operands), node.output.dtype)


@rewrite(Trait.ELEMENTWISE, *_ON_DATA, ops.softmax, ops.resize_bilinear)
def half_in_float32(b: Builder, node: Node) -> Replacement:
    """Compute an operator on float16 in float32, between two casts."""
    return _computed_in(b, node, torch.float32) if _has_plain_data(node, (torch.float16,)) else None


@rewrite(Trait.ELEMENTWISE, *_ON_DATA)
def small_integers_in_int32(b: Builder, node: Node) -> Replacement:
    """Compute an operator on booleans or on integers of 8 or 16 bits in int32."""
    is_logical = node.op in (ops.logical_and, ops.logical_or, ops.logical_not)
    if is_logical or not _has_plain_data(node, _SMALL):
        return None
    if node.op is ops.where:
        condition, *sides = node.inputs
        wide = b.where(condition, *(b.cast(x, torch.int32) for x in sides))
        return b.cast(wide, node.output.dtype)
    return _computed_in(b, node, torch.int32)


@rewrite(*_ON_DATA, ops.where)
def integers_in_float32(b: Builder, node: Node) -> Replacement:
    """Compute an operator on integers in float32, if they are proved to have at most 24 bits."""
    if not _has_plain_data(node, _INTEGERS) or node.op is ops.matmul:
        return None
    ranges = map(value_range, (*_data(node), node.output))
    is_exact = all(max(map(abs, each)) <= _LARGEST_EXACT_FLOAT for each in ranges)
    return _computed_in(b, node, torch.float32) if is_exact else None


@rewrite(ops.transpose, ops.take)
def move_in_halves(b: Builder, node: Node) -> Replacement:
    """Move the upper and the lower 16 bits of integers separately, as floats.

    This is only for Micro, which holds int64 in 32 bits.
    """
    if not _has_plain_data(node, _INTEGERS):
        return None
    x, indices = b.cast(node.inputs[0], torch.int32), node.inputs[1:]
    upper = b.floor_div(x, _HALF_WORD)
    halves = (b.cast(each, torch.float32) for each in (upper, b.sub(x, b.mul(upper, _HALF_WORD))))
    upper, lower = (b.cast(b.like(node, each, *indices), torch.int32) for each in halves)
    return b.cast(b.add(b.mul(upper, _HALF_WORD), lower), node.output.dtype)


@rewrite(ops.where)
def integer_where_by_products(b: Builder, node: Node) -> Replacement:
    """Select between integers by multiplying each side with ones and zeros."""
    if not _has_plain_data(node, _INTEGERS):
        return None
    condition, chosen, other = node.inputs
    ones = b.cast(condition, chosen.dtype)
    return b.add(b.mul(chosen, ones), b.mul(other, b.sub(1, ones)))


@rewrite(ops.neg, ops.abs)
def integer_sign_by_subtraction(b: Builder, node: Node) -> Replacement:
    """Negate integers as 0 - x, and take their magnitude as the greater of x and that."""
    if not _has_plain_data(node, _INTEGERS):
        return None
    negated = b.sub(0, node.inputs[0])
    return negated if node.op is ops.neg else b.maximum(node.inputs[0], negated)


@rewrite(ops.ceil, ops.floor, ops.round)
def integers_are_whole(b: Builder, node: Node) -> Replacement:
    """Leave integers as they are."""
    return node.inputs[0] if _has_plain_data(node, _INTEGERS) else None


@rewrite(ops.sum, ops.amax, ops.amin)
def integer_reduction_by_halving(b: Builder, node: Node) -> Replacement:
    """Reduce integers by combining the two halves of each axis until one element is left."""
    (x,) = node.inputs
    if not _has_plain_data(node, _INTEGERS) or not x.type.is_static:
        return None
    combine = {ops.sum: ops.add, ops.amax: ops.maximum, ops.amin: ops.minimum}[node.op]
    for axis in node.attrs.axes:
        while half := (length := x.type.max_shape[axis]) // 2:
            pairs = b.apply(combine, b.narrow(x, axis, 0, half), b.narrow(x, axis, half, half))
            x = b.concat(pairs, b.narrow(x, axis, 2 * half, length % 2), axis=axis)
    return x


@rewrite(ops.matmul)
def integer_matmul_by_sums(b: Builder, node: Node) -> Replacement:
    """Multiply integer matrices by summing the products of all rows with all columns."""
    if not _has_plain_data(node, _INTEGERS):
        return None
    left, right = node.inputs
    rank = left.rank
    rows = right if node.attrs.transpose_b else b.swap_axes(right, rank - 2, rank - 1)
    products = b.mul(b.unsqueeze(left, rank - 1), b.unsqueeze(rows, rank - 2))
    return b.squeeze(b.sum(products, axes=[rank]), rank)
