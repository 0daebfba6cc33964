"""Arithmetic, activations, comparisons and logic."""

import math
from typing import Any

import torch

from lowerdeck.frontend.aten.converters.complex_numbers import parts_of
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless
from lowerdeck.ir import Expr, Op, Value, ops
from lowerdeck.ir.builder import Operand

# Operators that map to one IR operator, once their operands are promoted to the result's type.
_DIRECT = {
    "neg": ops.neg,
    "sqrt": ops.sqrt,
    "rsqrt": ops.rsqrt,
    "exp": ops.exp,
    "log": ops.log,
    "sin": ops.sin,
    "cos": ops.cos,
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "erf": ops.erf,
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round.default": ops.round,
    "hardswish": ops.hardswish,
    "mul": ops.mul,
    "true_divide": ops.div,
    "floor_divide": ops.floor_div,
    "remainder": ops.remainder,
    "pow": ops.pow,
    "minimum": ops.minimum,
    "maximum": ops.maximum,
    "min.other": ops.minimum,
    "max.other": ops.maximum,
    "clamp_min.Tensor": ops.maximum,
    "clamp_max.Tensor": ops.minimum,
    "logical_not": ops.logical_not,
    "logical_and": ops.logical_and,
    "logical_or": ops.logical_or,
    "logical_xor": ops.not_equal,
}
_ON_BOOLEANS = {
    ops.add: ops.logical_or,
    ops.maximum: ops.logical_or,
    ops.mul: ops.logical_and,
    ops.minimum: ops.logical_and,
}
_BITWISE = {
    "bitwise_not": ops.logical_not,
    "bitwise_and": ops.logical_and,
    "bitwise_or": ops.logical_or,
    "bitwise_xor": ops.not_equal,
    "__and__": ops.logical_and,
    "__or__": ops.logical_or,
    "__xor__": ops.not_equal,
}
# For each comparison, the IR operator and whether the operands are swapped.
_COMPARISONS = {
    "eq": (ops.equal, False),
    "ne": (ops.not_equal, False),
    "lt": (ops.less, False),
    "le": (ops.less_equal, False),
    "gt": (ops.less, True),
    "ge": (ops.less_equal, True),
}


def _promoted(b: CallBuilder, op: Op, *operands: Operand) -> Value:
    """Apply an operator to operands that are promoted to the type of the call's result."""
    dtype = b.result.dtype
    if op in (ops.floor, ops.ceil, ops.round) and not dtype.is_floating_point:
        return b.promote(operands[0])
    return b.apply(
        _ON_BOOLEANS.get(op, op) if dtype == torch.bool else op, *map(b.promote, operands)
    )


def _register_direct(name: str, op: Op) -> None:
    converts(name)(lambda b, *operands: _promoted(b, op, *operands))


def _register_bitwise(name: str, op: Op) -> None:
    @converts(name)
    def bitwise(b: CallBuilder, *operands: Operand) -> Value:
        decline_unless(b.result.dtype == torch.bool)
        return _promoted(b, op, *operands)


def _register_comparison(name: str, op: Op, swaps: bool) -> None:
    @converts(name)
    def compare(b: CallBuilder, x: Value, y: Operand) -> Value:
        dtype = torch.result_type(_for_promotion(x), _for_promotion(y))
        return b.apply(
            op, *(b.promote(operand, dtype) for operand in ((y, x) if swaps else (x, y)))
        )


def _register_kernel(name: str, kernel: Any) -> None:
    """Import an operator as a call of a PyTorch kernel, on promoted operands."""
    converts(name)(lambda b, *operands: b.keep(kernel, *map(b.promote, operands))[0])


def _for_promotion(operand: Operand) -> Any:
    """Return an empty tensor or a number that `torch.result_type` treats like the operand."""
    if isinstance(operand, Value):
        return torch.empty((0,) if operand.rank else (), dtype=operand.dtype)
    return 0 if isinstance(operand, Expr) else operand


for _name, _op in _DIRECT.items():
    _register_direct(_name, _op)
for _name, _op in _BITWISE.items():
    _register_bitwise(_name, _op)
for _name, (_op, _swaps) in _COMPARISONS.items():
    _register_comparison(_name, _op, _swaps)
_register_kernel("__lshift__", torch.ops.aten.bitwise_left_shift.Tensor)
_register_kernel("__rshift__", torch.ops.aten.bitwise_right_shift.Tensor)
_register_kernel("log2", torch.ops.aten.log2.default)
_register_kernel("log10", torch.ops.aten.log10.default)


def scaled(b: CallBuilder, x: Operand, factor: Operand) -> Value:
    return b.promote(x) if factor == 1 else _promoted(b, ops.mul, x, factor)


@converts("abs")
def abs_(b: CallBuilder, x: Value) -> Value:
    if not x.dtype.is_complex:
        return b.abs(x)
    real, imag = parts_of(b, x)
    return b.sqrt(b.add(b.mul(real, real), b.mul(imag, imag)))


@converts("add")
def add(b: CallBuilder, x: Operand, y: Operand, alpha: Operand) -> Value:
    return _promoted(b, ops.add, x, scaled(b, y, alpha))


@converts("sub")
def sub(b: CallBuilder, x: Operand, y: Operand, alpha: Operand) -> Value:
    return _promoted(b, ops.sub, x, scaled(b, y, alpha))


@converts("rsub")
def rsub(b: CallBuilder, x: Operand, y: Operand, alpha: Operand) -> Value:
    return sub(b, y, x, alpha)


@converts("div")
def div(b: CallBuilder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc" and not b.result.dtype.is_floating_point:
        x, y = b.promote(x), b.promote(y)
        floored = b.floor_div(x, y)
        return b.where(_floor_is_below_truncation(b, x, y), b.add(floored, 1), floored)
    if rounding_mode == "trunc":
        return trunc(b, _promoted(b, ops.div, x, y))
    return _promoted(b, ops.floor_div if rounding_mode else ops.div, x, y)


@converts("fmod")
def integer_fmod(b: CallBuilder, x: Operand, y: Operand) -> Value:
    """Compute an integer `fmod` exactly from `remainder`. The runtime's kernel uses floats."""
    decline_unless(not b.result.dtype.is_floating_point)
    x, y = b.promote(x), b.promote(y)
    return b.sub(b.remainder(x, y), b.where(_floor_is_below_truncation(b, x, y), y, 0))


def _floor_is_below_truncation(b: CallBuilder, x: Value, y: Value) -> Value:
    """Return a mask of where the quotient of two integers is negative and not whole."""
    signs_differ = b.not_equal(b.less(x, 0), b.less(y, 0))
    return b.logical_and(signs_differ, b.not_equal(b.remainder(x, y), 0))


@converts("trunc")
def trunc(b: CallBuilder, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return b.add(b.floor(b.clamp(x, low=0.0)), b.ceil(b.clamp(x, high=0.0)))


@converts("round.decimals")
def round_to_decimals(b: CallBuilder, x: Value, decimals: int) -> Value:
    decline_unless(x.dtype in (torch.float32, torch.float64))
    there, back = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    return back(b.round(there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@converts("hypot")
def hypot(b: CallBuilder, x: Value, y: Value) -> Value:
    x, y = b.abs(b.promote(x)), b.abs(b.promote(y))
    # After dividing by the longer side, the squares neither overflow nor underflow.
    limits = torch.finfo(x.dtype)
    unit = b.clamp(b.maximum(x, y), limits.tiny, limits.max / 8)
    x, y = b.div(x, unit), b.div(y, unit)
    return b.mul(b.sqrt(b.add(b.mul(x, x), b.mul(y, y))), unit)


def _register_ignoring_nan(name: str, op: Op) -> None:
    @converts(name)
    def ignoring_nan(b: CallBuilder, x: Value, y: Value) -> Value:
        x, y = b.promote(x), b.promote(y)
        return b.where(b.equal(x, x), b.where(b.equal(y, y), _promoted(b, op, x, y), x), y)


_register_ignoring_nan("fmax", ops.maximum)
_register_ignoring_nan("fmin", ops.minimum)


@converts("reciprocal")
def reciprocal(b: CallBuilder, x: Value) -> Value:
    return _promoted(b, ops.div, 1, x)


@converts("exp2")
def exp2(b: CallBuilder, x: Value) -> Value:
    return _promoted(b, ops.pow, 2, x)


@converts("clamp", "clip", "hardtanh", "clamp_min.default")
def clamp(b: CallBuilder, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    x = b.promote(x)
    if isinstance(low, Value | Expr) or isinstance(high, Value | Expr):
        x = x if low is None else b.maximum(x, b.promote(low))
        return x if high is None else b.minimum(x, b.promote(high))
    if any(limit is not None and math.isnan(limit) for limit in (low, high)):
        # PyTorch gives NaN everywhere, whereas kernels ignore such a limit.
        return b.add(x, math.nan)
    if low is not None and high is not None:
        low = min(low, high)
    number = float if x.dtype.is_floating_point else int
    return b.clamp(x, *(None if limit is None else number(limit) for limit in (low, high)))


@converts("clamp_max.default")
def clamp_max(b: CallBuilder, x: Value, high: Operand) -> Value:
    return clamp(b, x, None, high)


@converts("relu")
def relu(b: CallBuilder, x: Value) -> Value:
    return clamp(b, x, 0)


@converts("relu6")
def relu6(b: CallBuilder, x: Value) -> Value:
    return clamp(b, x, 0, 6)


@converts("hardsigmoid")
def hardsigmoid(b: CallBuilder, x: Value) -> Value:
    # With the clamp last, the scale and the shift can fold into the preceding layer.
    return b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0.0, 1.0)


@converts("silu")
def silu(b: CallBuilder, x: Value) -> Value:
    return b.mul(x, b.sigmoid(x))


@converts("gelu")
def gelu(b: CallBuilder, x: Value, approximate: str) -> Value:
    return b.gelu(x, approximate=approximate)


@converts("elu")
def elu(b: CallBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    decline_unless(input_scale > 0)
    curve = b.elu(scaled(b, x, input_scale), alpha=float(alpha * input_scale))
    return scaled(b, curve, scale / input_scale)


@converts("celu")
def celu(b: CallBuilder, x: Value, alpha: float) -> Value:
    return elu(b, x, alpha, 1, 1 / alpha)


@converts("leaky_relu")
def leaky_relu(b: CallBuilder, x: Value, slope: float) -> Value:
    return b.leaky_relu(x, slope=float(slope))


@converts("prelu")
def prelu(b: CallBuilder, x: Value, slopes: Value) -> Value:
    channels = slopes.shape[0] if slopes.rank else 1
    return b.prelu(x, b.reshape(slopes, (channels if axis == 1 else 1 for axis in range(x.rank))))


@converts("softplus")
def softplus(b: CallBuilder, x: Value, beta: float, threshold: float) -> Value:
    # Above `threshold`, PyTorch returns x. From 20 on, that differs by less than float32 rounding.
    decline_unless(threshold >= 20 and x.dtype != torch.float64)
    x = scaled(b, x, beta)
    small = b.exp(b.neg(b.abs(x)))
    # log(1 + u) rounds a tiny u away, so it is clamped between two partial sums of its series.
    below = b.mul(small, b.sub(1.0, b.mul(small, 0.5)))
    above = b.add(below, b.mul(b.mul(small, small), b.mul(small, 1 / 3)))
    tail = b.minimum(b.maximum(b.log(b.add(small, 1.0)), below), above)
    return scaled(b, b.add(b.clamp(x, low=0.0), tail), 1 / beta)


@converts("logit")
def logit(b: CallBuilder, x: Value, eps: float | None) -> Value:
    decline_unless(eps is None or 0 <= eps <= 0.5)
    x = b.promote(x) if eps is None else b.clamp(b.promote(x), eps, 1 - eps)
    return b.log(b.div(x, b.sub(1.0, x)))


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(b: CallBuilder, condition: Value, chosen: Operand, other: Operand) -> Value:
    return b.where(b.cast(condition, torch.bool), b.promote(chosen), b.promote(other))


@converts("masked_fill")
def masked_fill(b: CallBuilder, x: Value, mask: Value, fill: Operand) -> Value:
    return where(b, mask, fill, x)
