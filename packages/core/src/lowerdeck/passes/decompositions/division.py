"""Exact float remainders and floored quotients, built from products and comparisons."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.decompositions import arithmetic
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.decompositions.powers import leading_half
from lowerdeck.passes.ranges import value_range
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite

_BITS_PER_ROUND = 21
"""A quotient of up to this many bits is within 0.5 when it is computed by a reciprocal."""
_MODERATE = 2.0**64
_LEAST_FLOAT = 2.0**-149


def _split(b: Builder, x: Value) -> tuple[Value, Value]:
    """Split a float32 into two terms of 12 bits each, so that products of such terms are exact."""
    high = leading_half(b, x)
    return high, b.sub(x, high)


def _moderating_scale(b: Builder, size: Value) -> Value:
    """Return a power of two that scales a divisor away from overflow and from subnormal numbers."""
    one = b.tensor(1, size.dtype)
    raised = b.where(b.less(size, 1 / _MODERATE), _MODERATE, one)
    return b.where(b.less(_MODERATE, size), 1 / _MODERATE, raised)


def _short_remainder(b: Builder, x: Value, divisor: Value) -> Value:
    """Compute the exact remainder of non-negative numbers whose quotient is below 2^21."""
    scale = _moderating_scale(b, divisor)
    size, unit = b.mul(x, scale), b.mul(divisor, scale)
    # The nearest integer is the floored quotient, or one above it.
    guess = b.floor(b.add(b.mul(size, b.div(1.0, unit)), 0.5))
    product = b.mul(guess, unit)
    (high, low), (unit_high, unit_low) = _split(b, guess), _split(b, unit)
    rounding = b.sub(b.mul(high, unit_high), product)
    for pair in ((high, unit_low), (low, unit_high), (low, unit_low)):
        rounding = b.add(rounding, b.mul(*pair))
    remainder = b.sub(b.sub(size, product), rounding)
    remainder = b.where(b.less(remainder, 0.0), b.add(remainder, unit), remainder)
    return b.where(b.less(x, divisor), x, b.mul(remainder, b.div(1.0, scale)))


def _long_remainder(b: Builder, x: Value, divisor: Value) -> Value:
    """Compute |x| mod |divisor| by long division, in as many rounds as their ranges need."""
    x, multiples = b.abs(x), [b.abs(divisor)]
    most = min(value_range(x)[1], torch.finfo(x.dtype).max)
    least = max(value_range(multiples[0])[0], _LEAST_FLOAT)
    bits = math.log2(max(most / least, 1))
    for _ in range(math.floor(bits / _BITS_PER_ROUND)):
        multiples.append(b.mul(multiples[-1], 2.0**_BITS_PER_ROUND))
    for multiple in reversed(multiples):
        x = _short_remainder(b, x, multiple)
    return x


def _negated_if(b: Builder, condition: Value, x: Value) -> Value:
    return b.where(condition, b.neg(x), x)


def _signs_differ(b: Builder, x: Value, y: Value) -> Value:
    return b.not_equal(b.less(x, 0), b.less(y, 0))


@only_in_float
@rewrite(ops.floor_div, ops.remainder)
def floored_by_long_division(b: Builder, node: Node) -> Replacement:
    """Compute a float32 remainder or floored quotient exactly, by long division."""
    x, divisor = node.inputs
    if x.dtype != torch.float32 or arithmetic.has_exact_multiples(divisor):
        return None
    size = _long_remainder(b, x, divisor)
    remainder = _negated_if(b, b.less(x, 0), size)
    steps_down = b.logical_and(_signs_differ(b, x, divisor), b.less(0.0, size))
    if node.op is ops.remainder:
        return b.where(steps_down, b.add(remainder, divisor), remainder)
    # These are PyTorch's steps, so that a quotient too large to be exact is rounded alike.
    scale = _moderating_scale(b, b.abs(divisor))
    quotient = b.div(b.mul(b.sub(x, remainder), scale), b.mul(divisor, scale))
    quotient = b.sub(quotient, b.cast(steps_down, x.dtype))
    floor = b.floor(quotient)
    nearest = b.where(b.less(0.5, b.sub(quotient, floor)), b.add(floor, 1.0), floor)
    return b.where(b.equal(divisor, 0.0), b.mul(x, b.div(1.0, divisor)), nearest)


@only_in_float
@rewrite_call("fmod")
def fmod_by_remainder(b: Builder, node: Node, *arguments: Value | float) -> Replacement:
    """Compute `fmod` as the remainder of the absolute values, with the sign of the dividend."""
    dtype = node.output.dtype
    if dtype == torch.float64 or not dtype.is_floating_point:
        return None
    x, divisor = (b.cast(b.cast(b.tensor(each, dtype), dtype), torch.float32) for each in arguments)
    return b.cast(_negated_if(b, b.less(x, 0), b.remainder(b.abs(x), b.abs(divisor))), dtype)
