"""Searches a model's source files for Python branches on a size of 0 or 1.

An exported program has no record of such a branch, and its module cannot be run. But its nodes name
their source files, so the branch can be found if those files still exist.
"""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.frontend.aten.fx_graphs import all_calls
from lowerdeck.frontend.python_state.user_code import is_users_file
from lowerdeck.frontend.symbolic.guards import OPERATORS
from lowerdeck.frontend.symbolic.sizes import TRACED_MINIMUM

Axis = int | None
"""The axis whose size an expression is, or None if it may depend on any, as `numel()` does."""

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(.*)')


def lower_bounds_from_source(program: ExportedProgram) -> dict[str, int]:
    """Return the least size on the traced path for each symbol that is compared with 0, 1 or 2."""
    nodes_at: dict[tuple[str, str, str], list[fx.Node]] = defaultdict(list)
    for node in all_calls(program.graph_module):
        for frame in _FRAME.findall(node.meta.get("stack_trace") or ""):
            if is_users_file(frame[0]):
                nodes_at[frame].append(node)
    trees = {file: _parse("".join(linecache.getlines(file))) for file, _, _ in nodes_at}
    nodes_in: dict[tuple[str, ast.AST], list[fx.Node]] = defaultdict(list)
    for (file, line, code), nodes in nodes_at.items():
        is_unchanged = linecache.getline(file, int(line)).strip() == code.strip()
        function = _function_at(trees[file], int(line)) if is_unchanged else None
        nodes_in[file, function or _parse(code.strip())] += nodes
    lower_bounds: dict[str, int] = {}
    for (file, function), nodes in nodes_in.items():
        for part in _with_callees(function, trees[file]):
            for axis, low in _branches(part):
                for name in _symbols_on(axis, nodes):
                    lower_bounds[name] = max(low, lower_bounds.get(name, 0))
    return lower_bounds


def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")


def _functions(tree: ast.AST) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def _function_at(tree: ast.AST, line: int) -> ast.AST | None:
    around = [f for f in _functions(tree) if f.lineno <= line <= (f.end_lineno or 0)]
    return max(around, key=lambda function: function.lineno, default=None)


def _with_callees(function: ast.AST, tree: ast.AST) -> list[ast.AST]:
    """Return a function and those in its file that it calls, whose frames export omits."""
    found, candidates = [function], _functions(tree)
    for caller in found:
        calls = (node.func for node in ast.walk(caller) if isinstance(node, ast.Call))
        names = {ast.unparse(callee).removeprefix("self.") for callee in calls}
        found += [each for each in candidates if each.name in names and each not in found]
    return found


def _branches(function: ast.AST) -> Iterator[tuple[Axis, int]]:
    """Yield the axis of each size that is tested, and the least size that takes the traced path."""
    variables: dict[str, list[Axis]] = defaultdict(list)
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            _note_sizes(node.targets[0], node.value, variables)
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield from ((axis, 1) for axis in _axes(node.test, variables))
        if not isinstance(node, ast.Compare) or type(node.ops[0]) not in OPERATORS:
            continue
        sides, compare = (node.left, node.comparators[0]), OPERATORS[type(node.ops[0])]
        for order in (1, -1):
            size, limit = sides[::order]
            if isinstance(limit, ast.Constant) and type(limit.value) is int:
                low = _least_traced_size([compare(*(n, limit.value)[::order]) for n in range(4)])
                yield from ((axis, low) for axis in _axes(size, variables))


def _least_traced_size(outcomes: list[bool]) -> int:
    """Return the least size that takes the traced path, given a test's results at sizes 0 to 3."""
    at_zero, at_one, at_two, at_three = outcomes
    if at_two != at_three:
        # Export sees such a test itself, and records a guard.
        return 0
    return TRACED_MINIMUM if at_one != at_two else int(at_zero != at_two)


def _note_sizes(target: ast.expr, value: ast.expr, variables: dict[str, list[Axis]]) -> None:
    """Record in `variables` the sizes that an assignment stores, as in `b, t = x.shape`."""
    if isinstance(target, ast.Name):
        variables[target.id] += _axes(value, variables)
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            _note_sizes(*pair, variables)
    elif isinstance(target, ast.Tuple):
        is_whole = _is_shape(value) and all(isinstance(each, ast.Name) for each in target.elts)
        if is_whole or _is_shape(value.value if isinstance(value, ast.Subscript) else value):
            for axis, name in enumerate(target.elts):
                variables[ast.unparse(name)].append(axis if is_whole else None)


def _is_shape(node: ast.expr) -> bool:
    return ast.unparse(node).endswith((".shape", ".size()"))


def _axes(node: ast.expr, variables: dict[str, list[Axis]]) -> list[Axis]:
    """Return the axes whose size an expression may be."""
    match node:
        case ast.Name(name):
            return list(variables.get(name, ()))
        case ast.Subscript(shape, index) if _is_shape(shape):
            return [_literal(index)]
        case ast.Call(ast.Attribute(_, "size"), [index]):
            return [_literal(index)]
        case ast.Call(ast.Attribute(_, "numel" | "nelement")):
            return [None]
        case ast.Call(ast.Name("len"), [ast.Name()]):
            return [0]
        case ast.BinOp(left, ast.Mult(), right):
            return _axes(left, variables) + _axes(right, variables)
    return []


def _literal(index: ast.expr) -> Axis:
    text = ast.unparse(index)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _symbols_on(axis: Axis, nodes: list[fx.Node]) -> set[str]:
    """Return the symbols on this axis of every tensor that the nodes read or produce."""
    fakes = [each.meta.get("val") for node in nodes for each in (node, *node.all_input_nodes)]
    shapes: list[Any] = [
        fake.shape for fake in pytree.tree_leaves(fakes) if isinstance(fake, torch.Tensor)
    ]
    return {
        str(symbol)
        for shape in shapes
        for position, size in enumerate(shape)
        if axis in (None, position, position - len(shape)) and isinstance(size, torch.SymInt)
        for symbol in size.node.expr.free_symbols
    }
