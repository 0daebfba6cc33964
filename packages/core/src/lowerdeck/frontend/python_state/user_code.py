"""Finds the code that the user wrote for a model, and the outside variables that it uses."""

import dis
import inspect
import linecache
import os
import re
import site
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.objects import Kind, Scope
from lowerdeck.ir.origin import Frame

# torch may lie outside this environment's own folders, as it does on PYTHONPATH.
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *torch.__path__,
    )
)
_READS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


class UserCode:
    """The code of a model: its objects' methods, the functions it holds, and what those call."""

    def __init__(self, items: Iterable[Any]) -> None:
        items = list(items)
        holders = {type(item): None for item in items}
        self._classes = {
            base: None
            for cls in holders
            if objects.kind_of(cls) is Kind.HOLDER
            for base in cls.__mro__
        }
        self._held = [item for item in items if type(item) is types.FunctionType]

    def outer_variables(self) -> dict[str, Any]:
        """Return the class attributes, globals and closure cells that the code uses, by name.

        A copy of the model cannot have its own copies of these, since it runs the same code.
        """
        found: dict[str, Any] = {}
        functions = list(filter(_is_users, self._held))
        held = set(functions)
        for cls in self._classes:
            if methods := list(filter(_is_users, _methods(cls))):
                functions += methods
                names = [name for name, item in vars(cls).items() if _is_variable(name, item)]
                found[cls.__name__ + "'" * (cls.__name__ in found)] = Scope(cls, names)
        seen = set(functions)
        for number, function in enumerate(functions):
            instructions = _instructions(function.__code__)
            used = {
                instruction.argval: None
                for _, instruction in instructions
                if instruction.opname.endswith("_GLOBAL")
            }
            scope = Scope(function.__globals__, used)
            cells = function.__closure__ or ()
            found[f"globals {number}"] = scope
            if function not in held:
                found[f"closure {number}"] = function
            for holder in (scope, *cells):
                for item in objects.parts_of(holder).values():
                    if type(item) is types.FunctionType and _is_users(item) and item not in seen:
                        seen.add(item)
                        functions.append(item)
        self._held = functions
        return found

    def line_that_changes(self, path: str) -> Frame | None:
        """Return the line most likely to change the item at a path such as `self.cache['k']`."""
        name = re.sub(r"\[.*?\]|'+$", "", path).rpartition(".")[2]
        functions = [*self._held, *(method for cls in self._classes for method in _methods(cls))]
        # The least tuple wins: the user's code before a library's, `forward` first, writes first.
        lines = [
            (
                not _is_users(function),
                code.co_name != "forward",
                instruction.opname not in _WRITES,
                code.co_filename,
                instruction.positions.lineno,
            )
            for function in functions
            for code, instruction in _instructions(function.__code__)
            if instruction.opname in _READS + _WRITES and instruction.argval == name
            if instruction.positions and instruction.positions.lineno
        ]
        if not lines:
            return None
        *_, file, line = min(lines)
        return Frame(file, line, linecache.getline(file, line).strip())


def is_users_file(file: str) -> bool:
    """Return whether a source file is outside the installed libraries."""
    return not file.startswith((*_LIBRARIES, "<frozen", "<eval_with_key"))


def _is_users(function: types.FunctionType) -> bool:
    return is_users_file(function.__code__.co_filename)


def _is_variable(name: str, item: Any) -> bool:
    return not name.startswith("__") and not hasattr(type(item), "__get__")


def _methods(cls: type) -> Iterator[types.FunctionType]:
    for name, item in vars(cls).items():
        function = item.fget if isinstance(item, property) else item
        if isinstance(function, types.FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
            if name != "__init__" and isinstance(function, types.FunctionType):
                yield function


def _instructions(code: types.CodeType) -> Iterator[tuple[types.CodeType, dis.Instruction]]:
    yield from ((code, instruction) for instruction in dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
