"""Converts torch's symbolic sizes, which are sympy expressions, to the IR's `Dim`."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.frontend.symbolic.data_sizes import ExportedSizes, unique_name
from lowerdeck.ir import Dim, Symbol, TensorType, dims
from lowerdeck.ir.dims import UNBOUNDED

TRACED_MINIMUM = 2
"""Export traces as if every dynamic size were at least this."""


class SizeReader:
    """Converts the sizes of one program, given its range for each symbol."""

    def __init__(
        self, ranges: Mapping[Any, Any], lower_bounds: Mapping[str, int] | None = None
    ) -> None:
        """`lower_bounds` replaces the lower bounds of some symbols, by name."""
        self._ranges, self._lower_bounds = ranges, lower_bounds or {}
        self._sizes: dict[Any, Dim] = {}
        self.from_data = ExportedSizes()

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
            if shape_env.is_unbacked_symint(expression):
                return _symbol(unique_name(str(expression)), limits, from_data=True)
            name = str(expression)
            return _symbol(name, limits, from_data=False, low=self._lower_bounds.get(name))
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
        # No `Expr` computes this size. It is defined from a tensor if the model computes it as a
        # number, and is otherwise refused later, with the source line of an operator that uses it.
        return _symbol(str(expression), shape_env.bound_sympy(expression), from_data=True)

    def _as_ratio(self, expression: Any, shape_env: Any) -> tuple[Dim, Dim] | None:
        """Return a float expression, as in `int(height * 0.5)`, as a numerator and a divisor."""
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
                numerators, divisors = zip(*parts, strict=True)
                return dims.product(numerators), dims.product(divisors)
            case "IntTrueDiv" | "FloatTrueDiv":
                return parts[0][0] * parts[1][1], parts[0][1] * parts[1][0]
        return None


def _symbol(name: str, limits: Any, from_data: bool, low: int | None = None) -> Dim:
    low = int(max(limits.lower, -UNBOUNDED)) if low is None else low
    high = int(min(limits.upper, UNBOUNDED))
    return low if low == high else dims.of(Symbol(name, low, high, from_data))


def declared_lower_bounds(program: ExportedProgram, minimums: Sequence[Any] = ()) -> dict[str, int]:
    """Return a lower bound of 1 for each symbol that export, and not the user, bounded by 2.

    Export does that for `Dim.AUTO`, `Dim.DYNAMIC` and the root of a derived `Dim`. The program does
    not record the minimum declared for the first two, so `minimums` gives it, by flat input and
    axis.
    """
    reader, names = SizeReader(program.range_constraints), program.graph_signature.user_inputs
    nodes = list(program.graph.find_nodes(op="placeholder"))[-len(names) :] if names else []
    allows_one: dict[str, bool] = {}
    for node, declared in itertools.zip_longest(nodes, minimums):
        fake = node.meta.get("val")
        shape: Any = fake.shape if isinstance(fake, torch.Tensor) else ()
        for axis, size in enumerate(shape):
            if (linear := dims.as_linear(reader.size(size))) and linear[0].low == TRACED_MINIMUM:
                symbol, scale, offset = linear
                limits = program.range_constraints.get(size.node.expr)
                least = (declared or {}).get(axis, limits.lower if limits else UNBOUNDED)
                allows_one[symbol.name] = allows_one.get(symbol.name, True) and (
                    max(least, 1) <= scale + offset
                )
    return {name: 1 for name, is_allowed in allows_one.items() if is_allowed}
