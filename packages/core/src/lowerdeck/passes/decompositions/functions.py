"""Decompositions of activations and other elementwise functions into the most common ones."""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.decompositions import arithmetic, powers
from lowerdeck.passes.exactness import must_be_exact
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite

_EXPONENT_BITS = 7
"""The bits of an exponent that matter: a base of 2 or more overflows float32 at exponent 2^7."""
_LEAST_RADICAND = 2.0**-100
"""Below this input, the residual x - guess^2 of a square root is subnormal and loses bits."""


@only_in_float
@rewrite(ops.sqrt)
def sqrt_by_correction(b: Builder, node: Node) -> Replacement:
    """Compute a square root as an estimate from `rsqrt` plus a correction, so that perfect squares
    have exact roots. This applies if the model rounds or returns the root.
    """
    if node.output.dtype == torch.float64 or not must_be_exact(node.output):
        return None
    x = b.cast(node.inputs[0], torch.float32)
    plain = b.div(1.0, b.rsqrt(x))
    guess = powers.leading_half(b, plain)
    # The square of the guess is exact, and sqrt(x) - g = (x - g * g) / (sqrt(x) + g).
    step = b.mul(b.sub(x, b.mul(guess, guess)), b.div(1.0, b.add(plain, guess)))
    is_ordinary = b.logical_and(b.less(_LEAST_RADICAND, x), b.less(b.abs(step), math.inf))
    return b.cast(b.where(is_ordinary, b.add(guess, step), plain), node.output.dtype)


@rewrite(ops.sqrt)
def sqrt_by_rsqrt(b: Builder, node: Node) -> Replacement:
    """Compute a square root as 1 / rsqrt(x), which is also right at zero and infinity."""
    return b.div(1.0, b.rsqrt(node.inputs[0]))


@only_in_float
@rewrite(ops.div)
def quotient_by_correction(b: Builder, node: Node) -> Replacement:
    """Compute a quotient as an estimate plus a correction, so that whole quotients are exact.

    This is for a target that multiplies by the reciprocal, on which 49 / 49 is just below 1.
    """
    if node.output.dtype == torch.float64:
        return None
    x, divisor = (b.cast(each, torch.float32) for each in node.inputs)
    inverse = b.div(1.0, divisor)
    plain = b.mul(x, inverse)
    guess, high = powers.leading_half(b, plain), powers.leading_half(b, divisor)
    rest = b.sub(b.sub(x, b.mul(guess, high)), b.mul(guess, b.sub(divisor, high)))
    refined = b.add(guess, b.mul(rest, inverse))
    return b.cast(b.where(b.equal(refined, refined), refined, plain), node.output.dtype)


@rewrite(ops.gelu)
def gelu_by_erf(b: Builder, node: Node) -> Replacement:
    """Compute the exact GELU as x * (1 + erf(x / sqrt(2))) / 2."""
    if node.attrs.approximate != "none":
        return None
    (x,) = node.inputs
    return b.mul(b.mul(x, 0.5), b.add(b.erf(b.mul(x, math.sqrt(0.5))), 1.0))


@rewrite(ops.leaky_relu)
def leaky_relu_by_prelu(b: Builder, node: Node) -> Replacement:
    """Rewrite `leaky_relu` as a `prelu` with one slope."""
    return b.prelu(node.inputs[0], node.attrs.slope)


def exp_minus_one(b: Builder, x: Value) -> Value:
    """Compute exp(x) - 1, by a series near zero, where the subtraction would lose every digit."""
    series = b.mul(x, b.add(b.mul(x, b.add(b.mul(x, 1 / 6), 0.5)), 1.0))
    return b.where(b.less(b.abs(x), 0.03), series, b.sub(b.exp(x), 1.0))


@rewrite(ops.elu)
def elu_by_exp(b: Builder, node: Node) -> Replacement:
    """Compute `elu` as max(x, 0) + alpha * (exp(min(x, 0)) - 1)."""
    (x,) = node.inputs
    curve = exp_minus_one(b, b.clamp(x, high=0.0))
    return b.add(b.clamp(x, low=0.0), b.mul(curve, node.attrs.alpha))


def has_sign_bit(b: Builder, x: Value) -> Value:
    """Compute whether each element is negative, counting -0.0 as negative."""
    return b.less(b.add(x, b.div(1.0, x)), 0.0)


def _is_odd(b: Builder, x: Value) -> Value:
    return b.equal(b.sub(x, b.mul(b.floor(b.mul(x, 0.5)), 2.0)), 1.0)


@rewrite(ops.round)
def round_by_floor(b: Builder, node: Node) -> Replacement:
    """Compute `round` as the floor, plus 1 for a fraction above 0.5 or a tie at an odd floor."""
    (x,) = node.inputs
    if not x.type.real.dtype.is_floating_point:
        return x
    floor = b.floor(x)
    rest = b.sub(x, floor)
    goes_up = b.logical_or(b.less(0.5, rest), b.logical_and(b.equal(rest, 0.5), _is_odd(b, floor)))
    return b.where(goes_up, b.add(floor, 1.0), floor)


@rewrite(ops.not_equal)
def not_equal_by_equal(b: Builder, node: Node) -> Replacement:
    """Rewrite `not_equal` as the negation of `equal`."""
    return b.logical_not(b.equal(*node.inputs))


@rewrite(ops.clamp)
def clamp_by_extremes(b: Builder, node: Node) -> Replacement:
    """Decompose `clamp` into a `maximum` and a `minimum`."""
    (x,), low, high = node.inputs, node.attrs.low, node.attrs.high
    x = x if low is None else b.maximum(x, low)
    return x if high is None else b.minimum(x, high)


@rewrite(ops.floor_div)
def floor_div_by_floor(b: Builder, node: Node) -> Replacement:
    """Compute a floored division of floats by a constant power of two as a corrected `floor`."""
    x, divisor = node.inputs
    if not arithmetic.has_exact_multiples(divisor):
        return None
    guess = b.floor(b.div(x, divisor))
    # The quotient is rounded, but its product with such a divisor is exact.
    is_high = b.less(x, b.mul(guess, divisor))
    is_low = b.less_equal(b.mul(b.add(guess, 1.0), divisor), x)
    floor = b.add(guess, b.sub(b.cast(is_low, x.dtype), b.cast(is_high, x.dtype)))
    # As in PyTorch, infinity has no floored quotient.
    return b.add(floor, b.mul(x, 0.0))


@only_in_float
@rewrite(ops.pow)
def pow_by_squares(b: Builder, node: Node) -> Replacement:
    """Compute a float power by repeated squaring for the integer part of its exponent, so that
    whole powers are exact. This applies if the model rounds or returns the power.
    """
    if not node.output.dtype.is_floating_point or not must_be_exact(node.output):
        return None
    exact = powers.power_from_nearest_power, powers.root_by_correction, arithmetic.pow_by_products
    for simpler in exact:
        if result := simpler.function(b, node):
            return result
    return _signed_power(b, node, _magnitude_by_squares)


@rewrite(ops.pow)
def pow_by_magnitude(b: Builder, node: Node) -> Replacement:
    """Compute a float power as exp(log(|x|) * y), and select its sign and special cases after."""
    if not node.output.dtype.is_floating_point:
        return None
    for simpler in (arithmetic.pow_by_products, arithmetic.pow_by_exp):
        if result := simpler.function(b, node):
            return result
    return _signed_power(b, node, _magnitude_by_exp)


def _magnitude_by_exp(b: Builder, size: Value, exponent: Value) -> Value:
    return b.exp(b.mul(b.log(size), exponent))


def _magnitude_by_squares(b: Builder, size: Value, exponent: Value) -> Value:
    factors, rest = [size], b.abs(exponent)
    for _ in range(_EXPONENT_BITS - 1):
        factors.append(b.mul(factors[-1], factors[-1]))
    power = b.tensor(1, size.dtype)
    steps = [(2.0**bit, factor) for bit, factor in enumerate(factors)]
    for step, factor in [*reversed(steps), (0.5, b.sqrt(size))]:
        is_set = b.less_equal(step, rest)
        power = b.where(is_set, b.mul(power, factor), power)
        rest = b.where(is_set, b.sub(rest, step), rest)
    power = b.where(b.equal(rest, 0.0), power, b.mul(power, _magnitude_by_exp(b, size, rest)))
    return b.where(b.less(exponent, 0.0), b.div(1.0, power), power)


def _signed_power(
    b: Builder, node: Node, magnitude_of: Callable[[Builder, Value, Value], Value]
) -> Value:
    """Compute |x|^y with `magnitude_of`, and then apply the sign and PyTorch's special cases."""
    x, exponent = node.inputs
    size = b.abs(x)
    is_one = b.logical_or(b.equal(exponent, 0.0), b.equal(size, 1.0))
    magnitude = b.where(is_one, 1.0, magnitude_of(b, size, exponent))
    signed = b.where(_is_odd(b, exponent), b.neg(magnitude), magnitude)
    is_whole = b.equal(b.floor(exponent), exponent)
    is_real = b.logical_or(is_whole, b.logical_or(b.equal(x, -torch.inf), b.equal(x, 0.0)))
    return b.where(has_sign_bit(b, x), b.where(is_real, signed, torch.nan), magnitude)
