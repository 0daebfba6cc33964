"""Turns export's guards on dynamic sizes into checks in the graph.

With `Dim.AUTO` or `Dim.DYNAMIC`, export traces only one side of a branch on a size, such as `if n %
2 == 0`, and records the condition as a guard. The graph is wrong for sizes that break the guard. A
program stores its guards as Python source, also in a `.pt2` file.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.symbolic.conditions import compare, is_float
from lowerdeck.frontend.symbolic.scalars import ARITHMETIC, as_tensor
from lowerdeck.ir import Builder, Dim, Expr, Graph, Node, Origin, Port, Value, dims, ops
from lowerdeck.ir.traversal import ancestors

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


def size_guard(position: int, axis: int) -> str:
    """Return the source text by which a guard refers to one axis of a flat input."""
    return f"L['flat_args'][{position}].size()[{axis}]"


def check_guards(
    graph: Graph, program: ExportedProgram, ports: Sequence[Port], extra: Sequence[str] = ()
) -> list[str]:
    """Add a check for each guard that the inputs' ranges do not prove, and return those as text.

    `extra` has further guards in the same syntax. The checks go first in the graph, so that they
    fail before any operator does.
    """
    b = Builder(graph, next(iter(graph), None), Origin("size check"))
    conditions: list[str] = []
    for guard in (*program._guards_code, *extra):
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
            holds = _evaluate(b, ast.parse(source, mode="eval").body, sizes)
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
                is_guard=True,
            )
    return conditions


def guard_nodes(graph: Graph) -> list[Node]:
    """Return the checks that `check_guards` added and the nodes that they read, in order."""
    checks = [node for node in graph if node.op is ops.check and vars(node.attrs).get("is_guard")]
    needed = ancestors(check.output for check in checks)
    return [node for node in graph if node in needed]


def _find_input(program: ExportedProgram, ports: Sequence[Port], source: str) -> tuple[str, Port]:
    """Return the user's name and the port of an input that a guard calls `L['batch']['ids']`."""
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
    """Return the path of each flat input, such as `batch['ids']`."""
    spec = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
    return [
        name + pytree.keystr(path)
        for name, argument in (*zip(names, args, strict=False), *kwargs.items())
        for path, _ in pytree.tree_leaves_with_path(argument)
    ]


def _evaluate(b: Builder, expression: ast.expr, sizes: Mapping[str, Dim]) -> Any:
    """Compute a guard as Python would: on sizes where possible, and else on tensors of rank 0.

    Raise `KeyError` for syntax or a function that is not supported.
    """

    def evaluate(*parts: ast.expr) -> list[Any]:
        return [_evaluate(b, part, sizes) for part in parts]

    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(ast.Not(), operand):
            (truth,) = evaluate(operand)
            return b.logical_not(truth) if isinstance(truth, Value) else not truth
        case ast.UnaryOp(sign, operand):
            factor = {ast.USub: -1, ast.UAdd: 1}[type(sign)]
            return _arithmetic(b, operator.mul, factor, *evaluate(operand))
        case ast.BinOp(left, function, right):
            return _arithmetic(b, OPERATORS[type(function)], *evaluate(left, right))
        case ast.Compare(left, [relation], [right]):
            return compare(b, OPERATORS[type(relation)], *evaluate(left, right))
        case ast.BoolOp(function, operands):
            return _and_or(b, isinstance(function, ast.Or), evaluate(*operands))
        case ast.IfExp(test, if_true, if_false):
            truth, *choices = evaluate(test, if_true, if_false)
            if isinstance(truth, Value):
                return b.where(truth, *_tensors(b, choices))
            return choices[0] if truth else choices[1]
        case ast.Call(function, operands):
            return _call(b, ast.unparse(function), evaluate(*operands))
    raise KeyError(type(expression).__name__)


def _and_or(b: Builder, is_or: bool, operands: Sequence[Value | bool]) -> Value | bool:
    if any(operand is is_or for operand in operands):
        return is_or
    unknown = [operand for operand in operands if isinstance(operand, Value)]
    join = b.logical_or if is_or else b.logical_and
    return functools.reduce(join, unknown) if unknown else not is_or


def _call(b: Builder, name: str, operands: Sequence[Any]) -> Any:
    if name in ("min", "max", "torch.sym_min", "torch.sym_max"):
        extreme = f"{name.removeprefix('torch.sym_')}imum"
        if _are_sizes(*operands):
            return functools.reduce(getattr(dims, extreme), operands)
        return functools.reduce(getattr(b, extreme), _tensors(b, operands))
    if len(operands) != 1:
        raise KeyError(name)
    if name == "abs":
        return b.abs(*_tensors(b, operands))
    number = as_tensor(b, operands[0], torch.float64)
    match name:
        case "math.floor" | "math.ceil" | "round":
            return b.cast(getattr(b, name.removeprefix("math."))(number), torch.int64)
        case "math.trunc":
            return b.cast(number, torch.int64)
        case "torch.sym_float":
            return number
        case "torch._sym_sqrt" | "math.sqrt":
            return b.sqrt(number)
        case "math.log2":
            return b.call(torch.ops.aten.log2.default, number, types=[number.type])[0]
    raise KeyError(name)


def _arithmetic(b: Builder, function: Callable[..., Any], left: Any, right: Any) -> Any:
    if function is operator.pow and _are_sizes(left) and type(right) is int and right >= 0:
        return dims.product([left] * right)
    if function in (operator.truediv, operator.pow):
        return ARITHMETIC[function](b, *(as_tensor(b, x, torch.float64) for x in (left, right)))
    if _are_sizes(left, right):
        return function(left, right)
    return ARITHMETIC[function](b, *_tensors(b, [left, right]))


def _tensors(b: Builder, numbers: Sequence[Any]) -> list[Value]:
    """Return the numbers as float64 tensors if any of them is a float, and else as int64."""
    dtype = torch.float64 if any(map(is_float, numbers)) else torch.int64
    return [as_tensor(b, number, dtype) for number in numbers]


def _are_sizes(*numbers: Any) -> bool:
    return all(isinstance(number, int | Expr) for number in numbers)
