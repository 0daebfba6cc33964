"""Computes the Python conditions of assertions and of `torch.cond` as boolean tensors.

Export simplifies numbers by using the model's own assertions: after `torch._check(n == 1)` it
replaces `n` by 1. A condition is therefore computed from the tensors that it came from, and never
from export's simplified expression.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.symbolic.scalars import ARITHMETIC, Scalar, as_tensor
from lowerdeck.ir import Builder, Expr, Value, dims

Number = Value | Expr | int | float

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_MIRRORED = {operator.gt: operator.lt, operator.ge: operator.le}
_LOGIC = {operator.and_: "logical_and", operator.or_: "logical_or", torch.sym_not: "logical_not"}


def as_boolean(b: Builder, condition: Any, floats: torch.dtype = torch.float64) -> Value:
    """Return a tensor, a symbolic boolean or a Python boolean as a boolean tensor.

    `floats` is the type used for arithmetic on floats from `.item()`. Python itself uses float64.
    """
    if isinstance(condition, Tensor):
        return b.cast(condition.read(b), torch.bool)
    return as_tensor(b, _evaluate(b, condition, floats), torch.bool)


def _evaluate(b: Builder, number: Any, floats: torch.dtype) -> Any:
    """Compute a number from its recorded arguments, as a tensor, a size or a Python constant."""
    if not isinstance(number, Scalar):
        return number
    if number.element:
        return number.element
    function = number.function
    if not number.is_from_data:
        floats = torch.float64
        if isinstance(number.fake, torch.SymInt):
            return number.read(b)
    if function in _COMPARISONS and (outcomes := _outcomes(number)):
        condition, if_true, if_false = outcomes
        if if_true == if_false:
            return if_true
        truth = as_boolean(b, condition, floats)
        return truth if if_true else b.logical_not(truth)
    is_logic = function in _LOGIC and isinstance(number.fake, torch.SymBool | bool)
    if not (is_logic or function in ARITHMETIC or function is torch.sym_ite):
        if number.is_from_data:
            raise _cannot_compute(b, f"`{function.__name__}` of a number from `.item()`")
        return number.read(b)
    operands = [_evaluate(b, argument, floats) for argument in number.arguments]
    if not any(isinstance(operand, Value | Expr) for operand in operands):
        return function(*operands)
    if is_logic:
        return getattr(b, _LOGIC[function])(*(as_boolean(b, x) for x in operands))
    if function in _COMPARISONS:
        return compare(b, function, *operands)
    return _compute(b, number, operands, floats)


def _cannot_compute(b: Builder, subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"A condition depends on {subject}, which a compiled model cannot compute.\n  {b.origin}\n"
        "  Write the condition with tensor operators, such as `mask.sum() > 0`."
    )


def _outcomes(comparison: Scalar) -> tuple[Any, bool, bool] | None:
    """Match `(1 if flag else 0) == 1`, which is how export tests a boolean.

    Return the flag, and the comparison's results for a true flag and for a false one.
    """
    choice, limit = comparison.arguments
    if not isinstance(choice, Scalar) or choice.function is not torch.sym_ite:
        return None
    flag, *numbers = choice.arguments
    if any(isinstance(number, Scalar) for number in (*numbers, limit)):
        return None
    return flag, comparison.function(numbers[0], limit), comparison.function(numbers[1], limit)


def _compute(b: Builder, number: Scalar, operands: Sequence[Number], floats: torch.dtype) -> Value:
    gives_float = isinstance(number.fake, float | torch.SymFloat)
    dtype = torch.int64
    if gives_float or any(map(is_float, operands)):
        is_double = any(isinstance(x, Value) and x.dtype == torch.float64 for x in operands)
        dtype = torch.float64 if is_double else floats
    if number.function is torch.sym_ite:
        flag, *choices = operands
        return b.where(as_boolean(b, flag), *(as_tensor(b, x, dtype) for x in choices))
    result = ARITHMETIC[number.function](b, *(as_tensor(b, x, dtype) for x in operands))
    return result if gives_float else b.cast(result, torch.int64)


def compare(b: Builder, function: Any, left: Number, right: Number) -> Value | bool:
    """Compare two numbers exactly, in float32 or int64 if that is enough, and else in float64.

    Return a Python boolean if the result is known at compile time.
    """
    if function in _MIRRORED:
        function, left, right = _MIRRORED[function], right, left
    if isinstance(left, Expr | int) and isinstance(right, Expr | int):
        low, high = dims.bounds(left - right)
        outcomes = {function(gap, 0) for gap in (low, high, min(max(0, low), high))}
        if len(outcomes) == 1:
            return bool(outcomes.pop())
    dtype = torch.float64 if is_float(left) or is_float(right) else torch.int64
    variables = [x for x in (left, right) if isinstance(x, Value | Expr)]
    if not variables:
        return bool(function(left, right))
    if all(isinstance(x, Value) and is_float(x) and x.dtype != torch.float64 for x in variables):
        dtype = torch.float32
        if function in (operator.lt, operator.le):
            is_strict = function is operator.lt
            left, right = _as_float32(left, not is_strict), _as_float32(right, is_strict)
        elif any(_as_float32(x, True) != x for x in (left, right)):
            return function is operator.ne
    return ARITHMETIC[function](b, as_tensor(b, left, dtype), as_tensor(b, right, dtype))


def _as_float32(number: Number, rounds_up: bool) -> Number:
    """Round a Python number up or down to a float32. Return a tensor or a size as it is."""
    if isinstance(number, Value | Expr):
        return number
    nearest = torch.tensor(number, dtype=torch.float64).float()
    if float(nearest) < number if rounds_up else float(nearest) > number:
        nearest = nearest.nextafter(torch.tensor(math.inf if rounds_up else -math.inf))
    return float(nearest)


def is_float(number: Number) -> bool:
    return number.dtype.is_floating_point if isinstance(number, Value) else type(number) is float
