"""Identities of arithmetic and logic. None of them adds to a result's rounding error."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.ranges import value_range
from lowerdeck.passes.rewriting import Replacement, rewrite

_NEUTRAL = {
    ops.add: 0,
    ops.sub: 0,
    ops.mul: 1,
    ops.div: 1,
    ops.pow: 1,
    ops.logical_and: True,
    ops.logical_or: False,
}


@rewrite(ops.add, ops.mul, ops.minimum, ops.maximum, ops.logical_and, ops.logical_or)
def constant_second(b: Builder, node: Node) -> Replacement:
    """Make a commutative operator's constant its second operand, where other rewrites expect it."""
    left, right = node.inputs
    return b.like(node, right, left) if left.is_constant and not right.is_constant else None


@rewrite(*_NEUTRAL)
def drop_neutral(b: Builder, node: Node) -> Replacement:
    """Remove an operator whose second operand is its identity element, as in x + 0 or x * 1."""
    x, operand = node.inputs
    return b.broadcast(x, node.output.shape) if uniform(operand) == _NEUTRAL[node.op] else None


@rewrite(ops.mul)
def integer_times_zero(b: Builder, node: Node) -> Replacement:
    """Replace an integer x * 0 by zeros. This is wrong for floats, where infinity * 0 is NaN."""
    result = node.output
    if result.dtype.is_floating_point or all(uniform(operand) != 0 for operand in node.inputs):
        return None
    return b.full(result.shape, 0, result.dtype)


@rewrite(ops.pow)
def square_by_mul(b: Builder, node: Node) -> Replacement:
    """Rewrite x ** 2 as x * x."""
    x, exponent = node.inputs
    return b.broadcast(b.mul(x, x), node.output.shape) if uniform(exponent) == 2 else None


@rewrite(ops.mul)
def square_of_root(b: Builder, node: Node) -> Replacement:
    """Rewrite sqrt(x) * sqrt(x) as x if x is not negative, as in a power spectrum."""
    root = node.inputs[0].made_by(ops.sqrt)
    if not root or node.inputs[0] is not node.inputs[1] or value_range(root.inputs[0])[0] < 0:
        return None
    return root.inputs[0]


@rewrite(ops.minimum, ops.maximum)
def limit_as_clamp(b: Builder, node: Node) -> Replacement:
    """Rewrite a minimum or maximum with a number as a clamp, which fuses into the layer before."""
    x, limit = node.inputs[0], uniform(node.inputs[1])
    if limit is None or x.shape != node.output.shape or x.dtype == torch.bool:
        return None
    return b.clamp(x, high=limit) if node.op is ops.minimum else b.clamp(x, low=limit)


@rewrite(ops.clamp)
def merge_clamps(b: Builder, node: Node) -> Replacement:
    """Merge two clamps in a row, if their ranges overlap."""
    inner = node.inputs[0].made_by(ops.clamp)
    if not inner:
        return None
    lows = [each.attrs.low for each in (inner, node) if each.attrs.low is not None]
    highs = [each.attrs.high for each in (inner, node) if each.attrs.high is not None]
    if lows and highs and max(lows) > min(highs):
        return None
    return b.clamp(inner.inputs[0], max(lows, default=None), min(highs, default=None))


@rewrite(ops.clamp)
def clamp_before_reshape(b: Builder, node: Node) -> Replacement:
    """Move a clamp ahead of a reshape, so that it can fuse into the layer that made its input."""
    reshaped = node.inputs[0].made_by(ops.reshape)
    if not reshaped or not reshaped.output.only_user:
        return None
    (source,) = reshaped.inputs
    if not (source.only_user and source.made_by(*LAYERS)):
        return None
    return b.reshape(b.like(node, source), node.output.shape)


@rewrite(ops.where)
def constant_where(b: Builder, node: Node) -> Replacement:
    """Replace a `where` whose condition is all true or all false by the operand that it selects."""
    condition, chosen, other = node.inputs
    truth = uniform(condition)
    return None if truth is None else b.broadcast(chosen if truth else other, node.output.shape)


@rewrite(ops.less, ops.less_equal)
def known_comparison(b: Builder, node: Node) -> Replacement:
    """Replace an integer comparison by a constant, if the ranges of its operands decide it.

    Masks and index wrapping often compare positions that cannot be negative with zero.
    """
    if node.inputs[0].dtype.is_floating_point:
        return None
    (left_low, left_high), (right_low, right_high) = map(value_range, node.inputs)
    margin = 1 if node.op is ops.less else 0
    always, never = left_high + margin <= right_low, left_low + margin > right_high
    return b.full(node.output.shape, always, torch.bool) if always or never else None
