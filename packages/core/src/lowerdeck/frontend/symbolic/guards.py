"""Turns what export assumed about dynamic sizes, beyond their ranges, into checks in the graph.

With `Dim.AUTO` or `Dim.DYNAMIC`, a branch on a size, such as `if n % 2 == 0`, is traced one way
and noted as a guard. The graph is wrong for sizes that break it. A program keeps its guards as
Python source, also in a `.pt2` file.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.symbolic.scalars import ARITHMETIC
from lowerdeck.ir import Builder, Dim, Expr, Graph, Origin, Port, Value, dims

GUARD = "size check"
"""The operator name in the origin of each node that computes a guard."""

_SIZE = re.compile(r"(L\[.*?)\.size\(\)\[(\d+)\]")
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ROUNDINGS = {"math.floor": "floor", "math.ceil": "ceil", "round": "round"}


def size_guard(position: int, axis: int) -> str:
    """The size of one axis of a flat input, as a guard's source writes it."""
    return f"L['flat_args'][{position}].size()[{axis}]"


def check_guards(
    graph: Graph, program: ExportedProgram, ports: Sequence[Port], more: Sequence[str] = ()
) -> list[str]:
    """Add a check for each guard that the inputs' types leave open, and return those as text.

    The checks go first, so that they fail before any operator does.
    """
    b = Builder(graph, next(iter(graph), None), Origin(GUARD))
    conditions: list[str] = []
    for guard in (*program._guards_code, *more):
        # Each size becomes a variable, so that the rest is plain arithmetic.
        sizes: dict[str, Dim] = {}
        source = text = guard
        try:
            for found in _SIZE.finditer(guard):
                name, port = _find_input(program, ports, found[1])
                variable = f"size_{len(sizes)}"
                sizes[variable] = port.type.shape[int(found[2])]  # type: ignore[union-attr]
                source = source.replace(found[0], variable)
                text = text.replace(found[0], f"{name}.shape[{found[2]}]")
            holds = _Evaluator(b, sizes).visit(ast.parse(source, mode="eval").body)
        except (KeyError, SyntaxError) as error:
            raise UnsupportedError(
                f"torch.export assumed `{text}`, which a compiled model cannot check. Make those "
                "axes static, or give them a range in which the model does not branch on them."
            ) from error
        if holds is not True and text not in conditions:
            conditions.append(text)
            b.check(
                b.tensor(holds, torch.bool),
                message="These input sizes break what torch.export assumed when it traced the "
                f"model: {text}. Pad the inputs to fit, or compile again with such sizes as the "
                "examples.",
            )
    return conditions


def _find_input(program: ExportedProgram, ports: Sequence[Port], source: str) -> tuple[str, Port]:
    """The input that a guard calls, say, `L['batch']['ids']`, and the user's name for it."""
    paths = _input_paths(program)
    if flat := re.fullmatch(r"L\['flat_args'\]\[(\d+)\]", source):
        return paths[int(flat[1])], ports[int(flat[1])]
    name = re.sub(r"^L\['(\w+)'\]", r"\1", source)
    # The program names `*args` as `args_0` and so on, and `**kwargs` by their keywords.
    spellings = [name, re.sub(r"^(\w+)\[(\d+)\]", r"\1_\2", name)]
    spellings.append(re.sub(r"^\w+\['(\w+)'\]", r"\1", name))
    for spelling in spellings:
        if spelling in paths:
            return name, ports[paths.index(spelling)]
    raise KeyError(source)


def _input_paths(program: ExportedProgram) -> list[str]:
    """Each flat input, as the argument's name and the path into it."""
    spec = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
    return [
        name + pytree.keystr(path)
        for name, argument in (*zip(names, args, strict=False), *kwargs.items())
        for path, _ in pytree.tree_leaves_with_path(argument)
    ]


class _Evaluator(ast.NodeVisitor):
    """Computes a guard as Python would: on sizes while it can, and else on tensors of rank 0."""

    def __init__(self, b: Builder, sizes: dict[str, Dim]) -> None:
        self._b, self._sizes = b, sizes

    def generic_visit(self, node: ast.AST) -> Any:
        raise KeyError(type(node).__name__)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Dim:
        return self._sizes[node.id]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return self._b.logical_not(operand) if isinstance(operand, Value) else not operand
        return self._arithmetic(operator.mul, {ast.USub: -1, ast.UAdd: 1}[type(node.op)], operand)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value | bool:
        operands, decisive = list(map(self.visit, node.values)), isinstance(node.op, ast.Or)
        if any(operand is decisive for operand in operands):
            return decisive
        open_ones = [operand for operand in operands if isinstance(operand, Value)]
        join = self._b.logical_or if decisive else self._b.logical_and
        return functools.reduce(join, open_ones) if open_ones else not decisive

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test, *choices = map(self.visit, (node.test, node.body, node.orelse))
        if isinstance(test, Value):
            return self._b.where(test, *self._tensors(choices))
        return choices[0] if test else choices[1]

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        function = OPERATORS[type(node.op)]
        return self._arithmetic(function, self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Value | bool:
        (relation,), (other,) = node.ops, node.comparators
        function, left, right = OPERATORS[type(relation)], self.visit(node.left), self.visit(other)
        if _are_sizes(left, right):
            low, high = dims.bounds(left - right)
            outcomes = {function(gap, 0) for gap in (low, high, min(max(0, low), high))}
            if len(outcomes) == 1:
                return bool(outcomes.pop())
        return ARITHMETIC[function](self._b, *self._tensors([left, right]))

    def visit_Call(self, node: ast.Call) -> Any:
        name, operands = ast.unparse(node.func), list(map(self.visit, node.args))
        if name in ("min", "max", "torch.sym_min", "torch.sym_max"):
            name = name.removeprefix("torch.sym_")
            if _are_sizes(*operands):
                return functools.reduce(getattr(dims, f"{name}imum"), operands)
            return functools.reduce(getattr(self._b, f"{name}imum"), self._tensors(operands))
        if len(operands) != 1:
            raise KeyError(name)
        if name == "abs":
            return self._b.abs(*self._tensors(operands))
        (number,) = self._tensors(operands, torch.float64)
        if name in _ROUNDINGS:
            return self._b.cast(getattr(self._b, _ROUNDINGS[name])(number), torch.int64)
        match name:
            case "math.trunc":
                return self._b.cast(number, torch.int64)
            case "torch.sym_float":
                return number
            case "torch._sym_sqrt" | "math.sqrt":
                return self._b.sqrt(number)
            case "math.log2":
                return self._b.call(torch.ops.aten.log2.default, number, types=[number.type])[0]
        raise KeyError(name)

    def _arithmetic(self, function: Callable[..., Any], left: Any, right: Any) -> Any:
        if function is operator.pow and _are_sizes(left) and type(right) is int and right >= 0:
            return dims.product([left] * right)
        if function in (operator.truediv, operator.pow):
            return ARITHMETIC[function](self._b, *self._tensors([left, right], torch.float64))
        if _are_sizes(left, right):
            return function(left, right)
        return ARITHMETIC[function](self._b, *self._tensors([left, right]))

    def _tensors(self, numbers: Sequence[Any], dtype: torch.dtype = torch.int64) -> list[Value]:
        """The numbers as tensors of one type, which is float64 if any of them is a float."""
        for number in numbers:
            if type(number) is float or (
                isinstance(number, Value) and number.dtype == torch.float64
            ):
                dtype = torch.float64
        return [self._b.cast(self._b.tensor(number, dtype), dtype) for number in numbers]


def _are_sizes(*numbers: Any) -> bool:
    return all(isinstance(number, int | Expr) for number in numbers)
