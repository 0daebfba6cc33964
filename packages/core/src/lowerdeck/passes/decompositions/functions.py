"""Activations and other elementwise functions from the few that every target has."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.decompositions import arithmetic
from lowerdeck.passes.rewriting import Replacement, rewrite

_LARGEST_INTEGER_EXPONENT = 31


@rewrite(ops.sqrt)
def sqrt_by_rsqrt(b: Builder, node: Node) -> Replacement:
    """One over `rsqrt`, which is right at zero and infinity too."""
    return b.div(1.0, b.rsqrt(node.inputs[0]))


@rewrite(ops.gelu)
def gelu_by_erf(b: Builder, node: Node) -> Replacement:
    """The exact form is x times the normal distribution function."""
    if node.attrs.approximate != "none":
        return None
    (x,) = node.inputs
    return b.mul(b.mul(x, 0.5), b.add(b.erf(b.mul(x, math.sqrt(0.5))), 1.0))


@rewrite(ops.leaky_relu)
def leaky_relu_by_prelu(b: Builder, node: Node) -> Replacement:
    """`prelu` with one slope."""
    return b.prelu(node.inputs[0], node.attrs.slope)


def exp_minus_one(b: Builder, x: Value) -> Value:
    """Near zero the subtraction would lose every digit, so there it is a series."""
    series = b.mul(x, b.add(b.mul(x, b.add(b.mul(x, 1 / 6), 0.5)), 1.0))
    return b.where(b.less(b.abs(x), 0.03), series, b.sub(b.exp(x), 1.0))


@rewrite(ops.elu)
def elu_by_exp(b: Builder, node: Node) -> Replacement:
    """The positive part plus the scaled exp(x) - 1 of the negative part."""
    (x,) = node.inputs
    curve = exp_minus_one(b, b.clamp(x, high=0.0))
    return b.add(b.clamp(x, low=0.0), b.mul(curve, node.attrs.alpha))


def has_minus(b: Builder, x: Value) -> Value:
    """True of -0.0 too."""
    return b.less(b.add(x, b.div(1.0, x)), 0.0)


def _is_odd(b: Builder, x: Value) -> Value:
    return b.equal(b.sub(x, b.mul(b.floor(b.mul(x, 0.5)), 2.0)), 1.0)


@rewrite(ops.round)
def round_by_floor(b: Builder, node: Node) -> Replacement:
    """The floor, plus one past a half, or at a half above an odd number."""
    (x,) = node.inputs
    floor = b.floor(x)
    rest = b.sub(x, floor)
    goes_up = b.logical_or(b.less(0.5, rest), b.logical_and(b.equal(rest, 0.5), _is_odd(b, floor)))
    return b.where(goes_up, b.add(floor, 1.0), floor)


@rewrite(ops.not_equal)
def not_equal_by_equal(b: Builder, node: Node) -> Replacement:
    """The negation of `equal`."""
    return b.logical_not(b.equal(*node.inputs))


@rewrite(ops.clamp)
def clamp_by_extremes(b: Builder, node: Node) -> Replacement:
    """It is a `maximum` and a `minimum`."""
    (x,), low, high = node.inputs, node.attrs.low, node.attrs.high
    x = x if low is None else b.maximum(x, low)
    return x if high is None else b.minimum(x, high)


@rewrite(ops.floor_div)
def floor_div_by_floor(b: Builder, node: Node) -> Replacement:
    """Floats over a constant that is a whole number or a power of two: a corrected floor."""
    x, divisor = node.inputs
    if not arithmetic.has_exact_multiples(divisor):
        return None
    guess = b.floor(b.div(x, divisor))
    # The quotient is rounded, but its product with such a divisor is exact.
    is_high = b.less(x, b.mul(guess, divisor))
    is_low = b.less_equal(b.mul(b.add(guess, 1.0), divisor), x)
    return b.add(guess, b.sub(b.cast(is_low, x.dtype), b.cast(is_high, x.dtype)))


@rewrite(ops.pow)
def integer_pow_by_products(b: Builder, node: Node) -> Replacement:
    """A small constant power of integers is a product."""
    x, exponent = node.inputs[0], uniform(node.inputs[1])
    if x.dtype.is_floating_point or exponent not in range(_LARGEST_INTEGER_EXPONENT + 1):
        return None
    assert exponent is not None
    result = x if exponent else b.tensor(1, x.dtype)
    for _ in range(int(exponent) - 1):
        result = b.mul(result, x)
    return b.broadcast(result, node.output.shape)


@rewrite(ops.pow)
def pow_by_magnitude(b: Builder, node: Node) -> Replacement:
    """Any other power of floats is an exponential, with the sign and special cases chosen apart."""
    x, exponent = node.inputs
    if not x.dtype.is_floating_point:
        return None
    for simpler in (arithmetic.pow_by_products, arithmetic.pow_by_exp):
        if result := simpler.function(b, node):
            return result
    size = b.abs(x)
    is_one = b.logical_or(b.equal(exponent, 0.0), b.equal(size, 1.0))
    magnitude = b.where(is_one, 1.0, b.exp(b.mul(b.log(size), exponent)))
    signed = b.where(_is_odd(b, exponent), b.neg(magnitude), magnitude)
    is_whole = b.equal(b.floor(exponent), exponent)
    is_real = b.logical_or(is_whole, b.logical_or(b.equal(x, -torch.inf), b.equal(x, 0.0)))
    return b.where(has_minus(b, x), b.where(is_real, signed, torch.nan), magnitude)
