"""Logarithms, powers and roots that are exact wherever their true value is a float.

With a plain `log` and `exp`, log2(8) and the cube root of 27 come out one bit below 3, which a
floor turns into 2. Where that bit matters, the integer part is therefore split off by exact
products, and `log` and `exp` see only the residual. In the exact cases the residual is 1 or 0,
which every target gets right.
"""

import math
from fractions import Fraction

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.exactness import must_be_exact
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite

_BASES = {"aten::log2": 2, "aten::log10": 10}
_HIGHEST_ROOT = 8
_LARGEST_NUMERATOR = 16


def _at_least_float32(b: Builder, x: Value) -> Value:
    return b.cast(x, torch.promote_types(x.dtype, torch.float32))


def _significand_bits(dtype: torch.dtype) -> int:
    """Return the number of bits in the significand of a float type."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def leading_half(b: Builder, x: Value) -> Value:
    """Round `x` to half of its bits (Veltkamp's split), so that two results multiply exactly."""
    scaled = b.mul(x, 2.0 ** math.ceil(_significand_bits(x.dtype) / 2) + 1)
    return b.sub(scaled, b.sub(scaled, x))


def _whole_power(b: Builder, base: float, exponent: Value) -> tuple[Value, Value, Value]:
    """Round `exponent` to the nearest integer n for which the type holds base^n.

    Return n, and base^n as a numerator and a denominator, one of which is 1.
    """
    most = math.floor(-math.log(torch.finfo(exponent.dtype).tiny, base) + 1e-9)
    whole = b.floor(b.clamp(b.add(exponent, 0.5), -float(most), float(most)))
    rest, power = b.abs(whole), b.tensor(1, exponent.dtype)
    for bit in reversed(range(most.bit_length())):
        step = 1 << bit
        is_set = b.clamp(b.sub(rest, step - 1), 0.0, 1.0)
        power = b.mul(power, b.clamp(b.mul(is_set, float(base) ** step), low=1.0))
        rest = b.sub(rest, b.mul(is_set, step))
    above = b.clamp(b.mul(power, b.clamp(whole, 0.0, 1.0)), low=1.0)
    below = b.clamp(b.mul(power, b.clamp(b.neg(whole), 0.0, 1.0)), low=1.0)
    return whole, above, below


def _rough_log(b: Builder, x: Value) -> Value:
    """Compute a logarithm that serves only as an estimate.

    The `abs` keeps it from being merged with the model's own `log`, which must be precise.
    """
    return b.log(b.abs(x))


def log1p_series(b: Builder, x: Value) -> Value:
    """Compute log(1 + x) for a small x, by the first three terms of its Taylor series."""
    return b.mul(x, b.add(b.mul(x, b.sub(b.mul(x, 1 / 3), 0.5)), 1.0))


def _log_precise_near_one(b: Builder, x: Value) -> Value:
    """Compute log(x), by a series near 1, where a target's error may be as large as the result."""
    reach = 2.0 ** -(_significand_bits(x.dtype) // 3)
    near = b.clamp(x, 1 - reach, 1 + reach)
    series = log1p_series(b, b.sub(near, 1.0))
    return b.add(b.log(b.div(x, near)), series)


def integer_power(b: Builder, x: Value, count: int) -> Value:
    """Raise `x` to a positive integer power by repeated squaring."""
    result = x
    for bit in f"{count:b}"[1:]:
        result = b.mul(result, result)
        result = b.mul(result, x) if bit == "1" else result
    return result


@only_in_float
@rewrite_call("log2", "log10", any_shapes=True)
def log_from_nearest_power(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute `log2` or `log10` as the exponent of the nearest power, plus the logarithm of the
    ratio to that power. This applies if the model rounds or returns the result.
    """
    if not x.dtype.is_floating_point or not must_be_exact(node.output):
        return None
    b.inherit(node, as_part=True)
    x, base = _at_least_float32(b, x), _BASES[node.attrs.overload.name()]
    scale = 1 / math.log(base)
    whole, above, below = _whole_power(b, base, b.mul(_rough_log(b, x), scale))
    rest = _log_precise_near_one(b, b.div(b.mul(x, below), above))
    return b.cast(b.add(whole, b.mul(rest, scale)), node.output.dtype)


@rewrite_call("log2", "log10", any_shapes=True)
def log_by_natural_log(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute `log2` or `log10` as the natural logarithm times a constant."""
    scale = 1 / math.log(_BASES[node.attrs.overload.name()])
    return b.cast(b.mul(b.log(_at_least_float32(b, x)), scale), x.dtype)


@only_in_float
@rewrite(ops.pow)
def power_from_nearest_power(b: Builder, node: Node) -> Replacement:
    """Compute a power of a constant base of at least 2 by repeated squaring for the integer part of
    its exponent. This applies if the model rounds or returns the power.
    """
    base, exponent = uniform(node.inputs[0]), node.inputs[1]
    if base is None or not 2 <= base < 2**24 or not exponent.dtype.is_floating_point:
        return None
    if not must_be_exact(node.output):
        return None
    exponent = _at_least_float32(b, exponent)
    whole, above, below = _whole_power(b, base, exponent)
    rest = b.exp(b.mul(b.sub(exponent, whole), math.log(base)))
    power = b.cast(b.div(b.mul(rest, above), below), node.output.dtype)
    return b.broadcast(power, node.output.shape)


@only_in_float
@rewrite(ops.pow)
def root_by_correction(b: Builder, node: Node) -> Replacement:
    """Compute a power with an exponent such as 1/3 or 1.5 from an estimate of the root, times the
    root of the residual. This applies if the model rounds or returns the power.
    """
    x, exponent = node.inputs[0], uniform(node.inputs[1])
    if exponent is None or not math.isfinite(exponent) or not x.dtype.is_floating_point:
        return None
    ratio = Fraction(exponent).limit_denominator(_HIGHEST_ROOT)
    count, degree = abs(ratio.numerator), ratio.denominator
    is_ratio = torch.tensor(float(ratio), dtype=torch.float64).to(x.dtype).item() == exponent
    # In 16 bits, 1/3 is too far from a third for any root to be exact.
    is_close = math.isclose(ratio, exponent, rel_tol=torch.finfo(torch.float32).eps)
    if not (is_ratio and is_close) or degree == 1 or abs(exponent) == 0.5:
        return None
    if count > _LARGEST_NUMERATOR or not must_be_exact(node.output):
        return None
    x = _at_least_float32(b, x)
    # Other negative numbers give NaN, but minus infinity gives the same power as infinity.
    is_minus_infinity = b.clamp(b.sub(torch.finfo(x.dtype).min, x), 0.0, 1.0)
    x = b.mul(x, b.sub(1.0, b.mul(is_minus_infinity, 2.0)))
    # Zero and infinity get a finite, non-zero guess, and reach the result through the residual.
    limit = (torch.finfo(x.dtype).max / 8) ** (1 / degree)
    guess = leading_half(b, b.clamp(b.exp(b.mul(_rough_log(b, x), 1 / degree)), 1 / limit, limit))
    rest = _log_precise_near_one(b, b.div(x, integer_power(b, guess, degree)))
    power = integer_power(b, b.mul(guess, b.exp(b.mul(rest, 1 / degree))), count)
    power = power if exponent > 0 else b.div(1.0, power)
    return b.broadcast(b.cast(power, node.output.dtype), node.output.shape)
