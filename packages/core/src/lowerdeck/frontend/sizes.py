"""Turns torch's symbolic sizes into the IR's."""

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch

from lowerdeck.ir import Dim, Symbol, TensorType, dims

UNBOUNDED = 2**31 - 1
"""The bound of a size that has none, which is the most that a runtime's sizes can hold."""


class SizeReader:
    """Converts sympy expressions, given the program's range for each symbol."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._sizes: dict[Any, Dim] = {}

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(tensor.dtype, tuple(map(self.size, tensor.shape)))

    def size(self, size: int | torch.SymInt) -> Dim:
        return size if isinstance(size, int) else self._convert(size.node.expr, size.node.shape_env)

    def _convert(self, expression: Any, shape_env: Any) -> Dim:
        if expression not in self._sizes:
            self._sizes[expression] = self._translate(expression, shape_env)
        return self._sizes[expression]

    def _translate(self, expression: Any, shape_env: Any) -> Dim:
        def operands() -> list[Dim]:
            return [self._convert(argument, shape_env) for argument in expression.args]

        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            limits = self._ranges.get(expression) or shape_env.var_to_range[expression]
            return _symbol(str(expression), limits, shape_env.is_unbacked_symint(expression))
        match type(expression).__name__:
            case "Add":
                return sum(operands())
            case "Mul" if all(argument.is_integer for argument in expression.args):
                return dims.product(operands())
            case "Pow" | "PowByNatural" if expression.args[1].is_Integer and expression.args[1] > 0:
                return dims.product([operands()[0]] * int(expression.args[1]))
            case "FloorDiv" | "CleanDiv":
                return operands()[0] // operands()[1]
            case "Mod" | "PythonMod":
                return operands()[0] % operands()[1]
            case "Min":
                return functools.reduce(dims.minimum, operands())
            case "Max":
                return functools.reduce(dims.maximum, operands())
            case "TruncToInt" | "FloorToInt" | "CeilToInt" as rounding:
                if ratio := self._as_ratio(expression.args[0], shape_env):
                    numerator, divisor = ratio
                    if rounding == "CeilToInt":
                        return -(-numerator // divisor)
                    if rounding == "FloorToInt" or dims.lower(numerator) >= 0:
                        return numerator // divisor
        # No input's shape gives this size, which targets then refuse with the operator's place.
        return _symbol(str(expression), shape_env.bound_sympy(expression), from_data=True)

    def _as_ratio(self, expression: Any, shape_env: Any) -> tuple[Dim, Dim] | None:
        """A floating-point size as an exact fraction, as in `int(height * 0.5)`."""
        if expression.is_integer:
            return self._convert(expression, shape_env), 1
        if expression.is_Number:
            fraction = Fraction(float(expression))
            # A factor such as 0.1 rounds, and exact arithmetic would then disagree with Python's.
            return fraction.as_integer_ratio() if fraction.denominator <= 1024 else None
        parts = [
            part for argument in expression.args if (part := self._as_ratio(argument, shape_env))
        ]
        if len(parts) < len(expression.args):
            return None
        match type(expression).__name__:
            case "ToFloat":
                return parts[0]
            case "Mul":
                return dims.product(part[0] for part in parts), dims.product(
                    part[1] for part in parts
                )
            case "IntTrueDiv" | "FloatTrueDiv":
                return parts[0][0] * parts[1][1], parts[0][1] * parts[1][0]
        return None


def _symbol(name: str, limits: Any, from_data: bool) -> Dim:
    low, high = int(max(limits.lower, -UNBOUNDED)), int(min(limits.upper, UNBOUNDED))
    return low if low == high else dims.of(Symbol(name, low, high, from_data))
