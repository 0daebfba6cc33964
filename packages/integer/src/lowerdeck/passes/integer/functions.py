"""Non-linear functions in fixed point, accurate to about 15 bits.

Reciprocals, roots and logarithms are too steep near zero for a table. So the leading zeros of the
argument are shifted out, a table covers what is left, and the shift is applied to the result.
"""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Value, ops
from lowerdeck.passes.integer.fixed import Fixed, rescale

ONE = 32767
"""The integer that represents 1.0 in a table's results."""
SPACING = 1 << ops.TABLE_FRACTION_BITS
"""The distance between the inputs of two adjacent entries of an int16 table."""
KNOTS = torch.arange(-256, 257, dtype=torch.float64) * SPACING
"""The inputs at which an int16 table has its entries."""

_VANISHING_EXPONENT = math.log(2 * ONE) + 0.1
_FEW_DIVISORS = 8
_LONGEST_SHIFT = 31


def interpolate(b: Builder, x: Value, entries: torch.Tensor) -> Value:
    """Map int16 to int16 with an interpolated table, whose `entries` are the results at `KNOTS`."""
    table = b.constant(entries.round().clamp(-ONE - 1, ONE), torch.int16)
    return rescale(b, b.table(x, table), 1 / SPACING, torch.int16)


def interpolated(x: Fixed, outputs: torch.Tensor, low: float, high: float) -> Fixed:
    """Look up int16 values in a table that has these outputs, from `low` to `high`, at `KNOTS`."""
    # The difference between two neighbouring entries must fit in 16 bits too.
    scale = max(-low / (ONE + 1), high / ONE, float(outputs.diff().abs().max()) / (ONE - 1))
    return Fixed(x.b, interpolate(x.b, x.value, outputs / scale), scale, ONE + 1)


def _of_leading_bits(
    b: Builder, x: Value, first: int, function: Callable[[torch.Tensor], torch.Tensor]
) -> Fixed:
    """Look up `function` of x / 2^first, which must be at least 1. The results lie in [0, 1]."""
    entries = function((KNOTS * 2.0 ** (16 - first)).clamp(min=1)) * ONE
    return Fixed(b, interpolate(b, rescale(b, x, 2.0**-16, torch.int16), entries), 1 / ONE, ONE)


def _split(x: Fixed) -> tuple[Value, Value]:
    """Split positive integers into a mantissa that starts at bit 30, and an exponent."""
    b, value = x.b, x.in_int32().value
    zeros = b.leading_zeros(value)
    return b.shift_left(value, b.sub(zeros, 1)), b.sub(31, zeros)


def _reciprocal(b: Builder, mantissa: Value, numerator: float) -> Fixed:
    """Compute numerator / m in 16 bits, where m = mantissa / 2^30 and 0 < numerator <= 1 <= m < 2.

    A table takes 2 kB, which an NPU has to load at each use. For a few numbers, Newton's iteration
    is cheaper. It starts from 3 - m, and tracks the least and greatest value of m times the
    estimate. Each step squares the relative error, from 1/17 to 1/577 and then 1/665,857.
    """
    if mantissa.type.max_elements > _FEW_DIVISORS:
        return _of_leading_bits(b, mantissa, 30, lambda m: numerator / m)
    least, greatest, fraction_bits = 2.0, 2.25, 28
    estimate = b.sub(3 << fraction_bits, b.shift_right(mantissa, 30 - fraction_bits))
    for _ in range(2):
        total = least + greatest
        factor = b.sub(round(total * 2**fraction_bits), b.mul_shift(mantissa, estimate, shift=30))
        # The estimate grows at each step, so it gives up two fraction bits.
        estimate = b.mul_shift(estimate, factor, shift=fraction_bits + 2)
        least, greatest, fraction_bits = least * greatest, (total / 2) ** 2, fraction_bits - 2
    gain = ONE * numerator * 2 / (least + greatest) * 2.0 ** (_LONGEST_SHIFT - fraction_bits)
    result = b.mul_shift(estimate, round(gain), shift=_LONGEST_SHIFT)
    return Fixed(b, rescale(b, result, 1.0, torch.int16), 1 / ONE, ONE)


def exponential(x: Fixed) -> Fixed:
    """Compute exp(x) for x <= 0. If x has at most 256 steps, each gets a table entry of its own."""
    step = (
        x.scale / SPACING if x.bound <= 256 else min(x.scale * x.bound, _VANISHING_EXPONENT) / ONE
    )
    entries = (KNOTS.clamp(max=0) * step).exp() * ONE
    return Fixed(x.b, interpolate(x.b, x.at(step, torch.int16).value, entries), 1 / ONE, ONE)


def quotient(x: Fixed, divisor: Fixed, least: int = 1, scale: float | None = None) -> Fixed:
    """Compute x / divisor, for a divisor whose integers are at least `least`.

    A larger `least` keeps more bits of the result. Given a coarse `scale`, the result is rounded to
    it, which spares the caller a rescale of every element and costs the reciprocal up to one bit.
    """
    b, known = x.b, least.bit_length() - 1
    finest = x.scale / ONE * 2.0**-known / divisor.scale
    coarser = max(scale or finest, finest)
    dropped_bits = math.floor(math.log2(coarser / finest))
    mantissa, exponent = _split(divisor)
    product = x * _reciprocal(b, mantissa, finest * 2**dropped_bits / coarser)
    shift = b.add(exponent, dropped_bits - known) if dropped_bits != known else exponent
    if math.log2(divisor.bound) + dropped_bits - known >= _LONGEST_SHIFT + 1:
        # The longest shift already rounds every product to 0.
        shift = b.minimum(shift, _LONGEST_SHIFT)
    value = b.shift_right(product.value, shift)
    # The product of a wide `x` has itself dropped some bits.
    coarser *= round(product.scale * ONE / x.scale)
    return Fixed(b, value, coarser, math.ceil(product.bound / 2**dropped_bits))


def over_root(x: Fixed, radicand: Fixed) -> Fixed:
    """Compute x / sqrt(radicand), for a positive radicand."""
    b, value = x.b, radicand.in_int32().value
    # The shift is even, so that its square root is a shift too.
    half = b.shift_right(b.sub(b.leading_zeros(value), 2), 1)
    product = x * _of_leading_bits(b, b.shift_left(value, b.add(half, half)), 29, torch.rsqrt)
    result = b.shift_right(product.value, b.sub(15, half))
    return product.with_value(result).times(math.sqrt(2 / radicand.scale))


def logarithm(x: Fixed) -> Fixed:
    """Compute the natural logarithm of positive numbers."""
    b = x.b
    mantissa, exponent = _split(x)
    fraction = _of_leading_bits(b, mantissa, 30, torch.log2).in_int32().value
    offset = round(math.log2(x.scale) * ONE)
    value = b.add(b.add(b.mul(exponent, ONE), fraction), offset)
    return Fixed(b, value, math.log(2) / ONE, 32 * ONE + abs(offset))
