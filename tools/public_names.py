"""Finds the definition and the docstring of every public name.

The sources are parsed, because Python keeps no docstring of a constant or a field at run time.
"""

import ast
import copy
import functools
import importlib
import inspect
import itertools
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck.ir import Op

PUBLIC_MODULES: dict[str, list[dict[str, Any]]] = tomllib.loads(
    Path(__file__).with_name("api_groups.toml").read_text(encoding="utf-8")
)
"""The public modules, each with the groups into which the API reference sorts its names."""


@dataclass(frozen=True)
class Definition:
    """A public function, class or constant, or a member of a public class."""

    name: str
    module: str
    """The module whose source defines it."""
    line: int
    declaration: str
    """The name with its signature or type, as the reference shows it."""
    docstring: str
    parameters: Sequence[str] = ()
    members: Sequence["Definition"] = ()


def definitions(module_name: str) -> list[Definition]:
    """Return what a public module exports, in the order of the sources, without its submodules."""
    module = importlib.import_module(module_name)
    exported = {name: getattr(module, name) for name in _exported_names(module)}
    found = [
        _describe_export(module_name, name, value)
        for name, value in exported.items()
        if not inspect.ismodule(value)
    ]
    return sorted(found, key=lambda each: (each.module, each.line))


def _exported_names(module: Any) -> list[str]:
    """Return `__all__`. The module of the IR's operators has none, and exports all it imports."""
    if module.__name__ == "lowerdeck.ir.ops":
        return [name for name in vars(module) if not name.startswith("_")]
    return list(module.__all__)


def _describe_export(module: str, name: str, value: object) -> Definition:
    module, statement, docstring = _locate(module, name)
    if isinstance(value, Op):
        return Definition(name, module, statement.lineno, _call_of(value), value.summary)
    is_decorated = isinstance(statement, ast.FunctionDef) and not inspect.isroutine(value)
    if is_decorated and not hasattr(value, "__wrapped__"):
        # A decorator has turned the function into an object, such as a support rule.
        declaration = f"{name}: {type(value).__name__}"
        return Definition(name, module, statement.lineno, declaration, docstring)
    return _describe(module, name, statement, docstring)


def _call_of(op: Op) -> str:
    """Return an operator's name with its operands and attributes, as in `softmax(x)`."""
    if not inspect.isfunction(op.reference):
        # The reference is a function of torch, which has no signature to read.
        return op.name
    parameters = inspect.signature(op.reference).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{op.name}{bare}"


def _locate(module: str, name: str) -> tuple[str, ast.stmt, str]:
    """Follow a name's imports to its definition. Return the module, statement and docstring."""
    tree = _parse(module)
    for defined, statement, docstring in _statements(tree.body):
        if defined == name:
            return module, statement, docstring
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(each.name == name for each in node.names):
            return _locate(str(node.module), name)
    raise LookupError(f"{module} neither defines nor imports `{name}`.")


@functools.cache
def _parse(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(importlib.import_module(module)))


def _statements(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Yield each name that a block defines, with the statement and its docstring."""
    for statement, following in itertools.zip_longest(body, body[1:]):
        match statement:
            case ast.FunctionDef() | ast.ClassDef():
                yield statement.name, statement, ast.get_docstring(statement) or ""
            case (
                ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.Assign(targets=[ast.Attribute(ast.Name("self"), name)])
                | ast.AnnAssign(target=ast.Attribute(ast.Name("self"), name))
            ):
                yield name, statement, _string_in(following)
            case ast.Assign(targets=[ast.Tuple(elts=targets)]):
                for name in map(ast.unparse, targets):
                    yield name.removeprefix("self."), statement, _string_in(following)


def _string_in(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return inspect.cleandoc(text).strip()
    return ""


def _describe(module: str, name: str, statement: ast.stmt, docstring: str) -> Definition:
    definition = functools.partial(Definition, name, module, statement.lineno)
    match statement:
        case ast.ClassDef():
            bases = ", ".join(map(ast.unparse, statement.bases))
            declaration = f"class {name}({bases})" if bases else f"class {name}"
            return definition(declaration, docstring, members=_members(module, statement))
        case ast.FunctionDef():
            return definition(_signature(statement), docstring, _parameters(statement))
        case ast.AnnAssign():
            return definition(f"{name}: {ast.unparse(statement.annotation)}", docstring)
    return definition(name, docstring)


def _members(module: str, cls: ast.ClassDef) -> list[Definition]:
    """Return a class's constructor, and its public fields, methods and documented attributes."""
    members: dict[str, Definition] = {}
    for name, statement, docstring in _statements(cls.body):
        if name == "__init__" or not name.startswith("_"):
            members.setdefault(name, _describe(module, name, statement, docstring))
        if name == "__init__" and isinstance(statement, ast.FunctionDef):
            for attribute, assignment, text in _statements(statement.body):
                if text and not attribute.startswith("_"):
                    members[attribute] = _describe(module, attribute, assignment, text)
    return list(members.values())


def _signature(function: ast.FunctionDef) -> str:
    result = ast.unparse(function.returns) if function.returns else "Any"
    if any(ast.unparse(each).endswith("property") for each in function.decorator_list):
        return f"{function.name}: {result}"
    arguments = copy.copy(function.args)
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    return f"{function.name}({ast.unparse(arguments)})" + (
        "" if result == "None" else f" -> {result}"
    )


def _parameters(function: ast.FunctionDef) -> list[str]:
    arguments = [*function.args.args, *function.args.kwonlyargs]
    return [each.arg for each in arguments if each.arg not in ("self", "cls")]
