"""Decompositions of the elementwise functions that import leaves as `aten` nodes.

Import leaves them whole because a runtime's kernel, where there is one, computes them best.
"""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Value
from lowerdeck.ir.ops.aten_call import aten_name
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.decompositions.functions import exp_minus_one, has_sign_bit
from lowerdeck.passes.decompositions.powers import log1p_series
from lowerdeck.passes.rewriting import Replacement

_ARCTANGENT_TERMS = 8
_ROOT_IS_EXACT = 1e9
"""Above this x, sqrt(x * x + 1) rounds to x in every float type."""


def _sign(b: Builder, x: Value) -> Value:
    return b.sub(b.cast(b.less(0, x), x.dtype), b.cast(b.less(x, 0), x.dtype))


def _with_sign_of(b: Builder, x: Value, size: Value) -> Value:
    return b.where(has_sign_bit(b, x), b.neg(size), size)


def _log_one_plus(b: Builder, x: Value) -> Value:
    series = log1p_series(b, x)
    return b.where(b.less(b.abs(x), 0.02), series, b.log(b.add(x, 1.0)))


def _first_quadrant(b: Builder, y: Value, x: Value) -> Value:
    """Compute atan2 of non-negative coordinates, by a series for angles of up to pi/8."""
    is_steep = b.less(x, y)
    low, high = b.where(is_steep, x, y), b.where(is_steep, y, x)
    # Zero over zero counts as 0, and infinity over infinity as 1.
    on_diagonal = b.cast(b.less(0.0, low), x.dtype)
    slope = b.where(b.equal(low, high), on_diagonal, b.div(low, high))
    is_far = b.less(math.tan(math.pi / 8), slope)
    near = b.where(is_far, b.div(b.sub(slope, 1.0), b.add(slope, 1.0)), slope)
    square, series = b.mul(near, near), b.tensor(1 / (2 * _ARCTANGENT_TERMS - 1), x.dtype)
    for term in reversed(range(_ARCTANGENT_TERMS - 1)):
        series = b.sub(1 / (2 * term + 1), b.mul(series, square))
    angle = b.mul(series, near)
    angle = b.where(is_far, b.add(angle, math.pi / 4), angle)
    return b.where(is_steep, b.sub(math.pi / 2, angle), angle)


def _atan2(b: Builder, y: Value, x: Value) -> Value:
    angle = _first_quadrant(b, b.abs(y), b.abs(x))
    return _with_sign_of(b, y, b.where(has_sign_bit(b, x), b.sub(math.pi, angle), angle))


def _root_of_one_minus_square(b: Builder, x: Value) -> Value:
    """Compute sqrt(1 - x * x), without losing digits where |x| is near 1."""
    return b.sqrt(b.mul(b.sub(1.0, x), b.add(x, 1.0)))


def _log_of_sum(b: Builder, size: Value, excess: Value) -> Value:
    """Compute log(1 + excess) for `asinh` and `acosh`, or log(2 * size) where `size` is large."""
    far = b.add(b.log(size), math.log(2))
    return b.where(b.less(_ROOT_IS_EXACT, size), far, _log_one_plus(b, excess))


def _asinh(b: Builder, x: Value) -> Value:
    size, square = b.abs(x), b.mul(x, x)
    excess = b.add(size, b.div(square, b.add(b.sqrt(b.add(square, 1.0)), 1.0)))
    return _with_sign_of(b, x, _log_of_sum(b, size, excess))


def _acosh(b: Builder, x: Value) -> Value:
    above = b.sub(x, 1.0)
    return _log_of_sum(b, x, b.add(above, b.mul(b.sqrt(above), b.sqrt(b.add(x, 1.0)))))


def _atanh(b: Builder, x: Value) -> Value:
    return b.mul(b.sub(_log_one_plus(b, x), _log_one_plus(b, b.neg(x))), 0.5)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "expm1": exp_minus_one,
    "log1p": _log_one_plus,
    "tan": lambda b, x: b.div(b.sin(x), b.cos(x)),
    "atan2": _atan2,
    "atan": lambda b, x: _atan2(b, x, b.tensor(1, x.dtype)),
    "asin": lambda b, x: _atan2(b, x, _root_of_one_minus_square(b, x)),
    "acos": lambda b, x: _atan2(b, _root_of_one_minus_square(b, x), x),
    "cosh": lambda b, x: b.mul(b.add(b.exp(x), b.exp(b.neg(x))), 0.5),
    "sinh": lambda b, x: b.mul(b.sub(exp_minus_one(b, x), exp_minus_one(b, b.neg(x))), 0.5),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}


@rewrite_call(*_FUNCTIONS)
def special_function_by_series(b: Builder, node: Node, *operands: Value) -> Replacement:
    """Decompose `expm1`, `log1p`, `tan`, and the inverse trigonometric and hyperbolic functions
    into series and elementary functions.
    """
    dtype = node.output.dtype
    if not dtype.is_floating_point:
        return None
    promoted = (b.cast(x, torch.promote_types(dtype, torch.float32)) for x in operands)
    return b.cast(_FUNCTIONS[aten_name(node.attrs.overload)](b, *promoted), dtype)


@rewrite_call("sign", "isnan", "isinf")
def sign_or_test_by_comparisons(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute `sign`, `isnan` and `isinf` by comparisons."""
    name = aten_name(node.attrs.overload)
    if x.dtype.is_complex:
        return None
    if name == "sign":
        return x if x.dtype == torch.bool else _sign(b, x)
    if not x.dtype.is_floating_point:
        return b.full(x.shape, False, torch.bool)
    return b.not_equal(x, x) if name == "isnan" else b.equal(b.abs(x), math.inf)
