"""Identities of arithmetic and logic. None of them adds to a result's rounding error."""

import torch

from lowerdeck.ir import Builder, Node, ops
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
    """Later rewrites then look on one side only."""
    left, right = node.inputs
    return b.like(node, right, left) if left.is_constant and not right.is_constant else None


@rewrite(*_NEUTRAL)
def drop_neutral(b: Builder, node: Node) -> Replacement:
    x, operand = node.inputs
    return b.broadcast(x, node.output.shape) if uniform(operand) == _NEUTRAL[node.op] else None


@rewrite(ops.mul)
def integer_times_zero(b: Builder, node: Node) -> Replacement:
    """Not for floats, where infinity times zero is NaN."""
    result = node.output
    if result.dtype.is_floating_point or all(uniform(operand) != 0 for operand in node.inputs):
        return None
    return b.full(result.shape, 0, result.dtype)


@rewrite(ops.pow)
def square_by_mul(b: Builder, node: Node) -> Replacement:
    x, exponent = node.inputs
    return b.broadcast(b.mul(x, x), node.output.shape) if uniform(exponent) == 2 else None


@rewrite(ops.mul)
def square_of_root(b: Builder, node: Node) -> Replacement:
    """A power spectrum is the square of a magnitude."""
    root = node.inputs[0].made_by(ops.sqrt)
    if not root or node.inputs[0] is not node.inputs[1] or value_range(root.inputs[0])[0] < 0:
        return None
    return root.inputs[0]


@rewrite(ops.minimum, ops.maximum)
def limit_as_clamp(b: Builder, node: Node) -> Replacement:
    """A clamp fuses into the layer before it."""
    x, limit = node.inputs[0], uniform(node.inputs[1])
    if limit is None or x.shape != node.output.shape:
        return None
    return b.clamp(x, high=limit) if node.op is ops.minimum else b.clamp(x, low=limit)


@rewrite(ops.clamp)
def merge_clamps(b: Builder, node: Node) -> Replacement:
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
    """Next to the layer that made its input, a clamp can fuse."""
    reshaped = node.inputs[0].made_by(ops.reshape)
    if not reshaped or not reshaped.output.only_user:
        return None
    (source,) = reshaped.inputs
    if not (source.only_user and source.made_by(ops.conv, ops.conv_transpose, ops.linear)):
        return None
    return b.reshape(b.like(node, source), node.output.shape)


@rewrite(ops.where)
def known_choice(b: Builder, node: Node) -> Replacement:
    condition, chosen, other = node.inputs
    truth = uniform(condition)
    return None if truth is None else b.broadcast(chosen if truth else other, node.output.shape)


@rewrite(ops.less, ops.less_equal)
def known_comparison(b: Builder, node: Node) -> Replacement:
    """Masks and index wrapping often compare positions that cannot be negative with zero."""
    if node.inputs[0].dtype.is_floating_point:
        return None
    (left_low, left_high), (right_low, right_high) = map(value_range, node.inputs)
    margin = 1 if node.op is ops.less else 0
    always, never = left_high + margin <= right_low, left_low + margin > right_high
    return b.full(node.output.shape, always, torch.bool) if always or never else None
