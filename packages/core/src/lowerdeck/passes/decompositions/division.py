"""Remainders and whole quotients from products and comparisons.

Those of floats are exact while the quotient is below 2^22 and the divisor below 2^115.
"""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.decompositions import arithmetic
from lowerdeck.passes.decompositions.calls import rewrite_call
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite

_SPLITTER = 2.0**12 + 1


def _split(b: Builder, x: Value) -> tuple[Value, Value]:
    """Two halves of 12 bits each, whose products with other such halves are exact."""
    scaled = b.mul(x, _SPLITTER)
    high = b.sub(scaled, b.sub(scaled, x))
    return high, b.sub(x, high)


def _divide_sizes(b: Builder, x: Value, divisor: Value) -> tuple[Value, Value]:
    """The whole quotient and the rest of |x| over |divisor|."""
    x, divisor = b.abs(x), b.abs(divisor)
    # The nearest whole number is the true quotient, or one above it.
    guess = b.floor(b.add(b.div(x, divisor), 0.5))
    product = b.mul(guess, divisor)
    (high, low), (divisor_high, divisor_low) = _split(b, guess), _split(b, divisor)
    rounding = b.sub(b.mul(high, divisor_high), product)
    for pair in ((high, divisor_low), (low, divisor_high), (low, divisor_low)):
        rounding = b.add(rounding, b.mul(*pair))
    is_small = b.less(x, divisor)
    rest = b.sub(b.sub(x, product), rounding)
    is_high = b.less(rest, 0.0)
    return (
        b.where(is_small, 0.0, b.where(is_high, b.sub(guess, 1.0), guess)),
        b.where(is_small, x, b.where(is_high, b.add(rest, divisor), rest)),
    )


def _negated_if(b: Builder, condition: Value, x: Value) -> Value:
    return b.where(condition, b.neg(x), x)


def _signs_differ(b: Builder, x: Value, y: Value) -> Value:
    return b.not_equal(b.less(x, 0), b.less(y, 0))


@only_in_float
@rewrite(ops.floor_div, ops.remainder)
def floored_by_exact_product(b: Builder, node: Node) -> Replacement:
    """Other floats take the rounding error of quotient times divisor into account."""
    x, divisor = node.inputs
    if x.dtype != torch.float32 or arithmetic.has_exact_multiples(divisor):
        return None
    quotient, rest = _divide_sizes(b, x, divisor)
    is_negative = _signs_differ(b, x, divisor)
    steps_down = b.logical_and(is_negative, b.less(0.0, rest))
    if node.op is ops.remainder:
        signed = _negated_if(b, b.less(x, 0), rest)
        return b.where(steps_down, b.add(signed, divisor), signed)
    floored = b.sub(_negated_if(b, is_negative, quotient), b.cast(steps_down, x.dtype))
    # Infinity over a number has no rest, and so no floor. A number over zero is as in `div`.
    defined = b.where(b.equal(rest, rest), floored, rest)
    return b.where(b.equal(divisor, 0.0), b.div(x, divisor), defined)


@only_in_float
@rewrite_call("fmod", "div.Tensor_mode", "div.Scalar_mode")
def truncated_by_sizes(b: Builder, node: Node, *arguments: Value | float) -> Replacement:
    """`fmod`, and an integer division that rounds to zero, work on absolute values."""
    dtype = node.output.dtype
    if dtype == torch.float64:
        return None
    wide = torch.float32 if dtype.is_floating_point else dtype
    x, divisor = (b.cast(b.cast(b.tensor(each, dtype), dtype), wide) for each in arguments[:2])
    if len(arguments) > 2:
        size = b.floor_div(b.abs(x), b.abs(divisor))
        return (
            None if dtype.is_floating_point else _negated_if(b, _signs_differ(b, x, divisor), size)
        )
    return b.cast(_negated_if(b, b.less(x, 0), b.remainder(b.abs(x), b.abs(divisor))), dtype)
