"""Records every Python value that a model can reach, so that it can be compared and restored."""

import array
import enum
import pickle
import random
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.types import py_sym_types

from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.objects import Key, Kind, Parts, Scope

DYNAMIC = "dynamic"
"""The description of a number, or of a tensor's shape, that is known only at run time."""

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_VALUES = (type(None), str, bytes, int, float, complex, enum.Enum, range, slice, np.generic)
# These types change in place but have no parts that Python can see, so they are pickled.
_PICKLED = (
    np.ndarray,
    np.random.Generator,
    np.random.RandomState,
    bytearray,
    array.array,
    random.Random,
    Iterator,
)


@dataclass(frozen=True)
class _Pickled:
    data: bytes


class Snapshot:
    """The objects reachable from some roots, each named by its shortest path, like `self.h[0]`."""

    items: dict[str, Any]
    descriptions: dict[str, Hashable]
    """A comparable summary of each item: all that code can observe, except tensor elements."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.items, self.descriptions = {}, {}
        self._parts: dict[str, Parts] = {}
        self._children: dict[str, dict[Key, str]] = {}
        self._name_by_id: dict[int, str] = {}
        self._empty_tables: list[Any] = []
        self._pending: deque[tuple[str, str]] = deque()
        self._roots = [self._add(name, root) for name, root in roots.items()]
        while self._pending:
            self._expand(*self._pending.popleft())

    def tensors(self) -> dict[str, torch.Tensor]:
        items = self.items.items()
        return {name: item for name, item in items if issubclass(type(item), torch.Tensor)}

    def names_outside(self, closed: Mapping[str, Any]) -> list[str]:
        """Return the names that the roots reach without looking inside any item in `closed`."""
        if not closed:
            return list(self.items)
        reached, pending = dict.fromkeys(self._roots), deque(self._roots)
        while pending:
            name = pending.popleft()
            for child in () if name in closed else self._children.get(name, {}).values():
                if child not in reached:
                    reached[child] = None
                    pending.append(child)
        return list(reached)

    def restore(self, substitutes: Mapping[str, Any] | None = None, *, copy: bool = False) -> None:
        """Put every object back as it was, but with `substitutes` for the items of their names.

        With `copy`, each pickled item, such as an array or iterator, is replaced by a fresh copy.
        """
        made = dict(substitutes or {})

        def parts(name: str) -> Parts:
            return self._parts[name] | {key: item(at) for key, at in self._children[name].items()}

        def item(name: str) -> Any:
            if name not in made:
                original, description = self.items[name], self.descriptions[name]
                if copy and isinstance(description, _Pickled):
                    made[name] = pickle.loads(description.data)
                elif objects.kind_of(type(original)) is Kind.COMPOUND:
                    made[name] = objects.rebuilt(original, parts(name))
                else:
                    return original
            return made[name]

        for table in self._empty_tables:
            table.clear()
        for name in self._parts:
            if objects.kind_of(type(self.items[name])) is Kind.HOLDER:
                objects.refill(self.items[name], parts(name))

    def _add(self, name: str, item: Any, prefix: str | None = None) -> str:
        """Record an item, and return its name. Its parts are named after `prefix`, if given."""
        if id(item) in self._name_by_id:
            return self._name_by_id[id(item)]
        while name in self.items:
            name += "'"
        self.items[name] = item
        kind = objects.kind_of(type(item))
        if kind is Kind.LEAF:
            self.descriptions[name] = _describe_leaf(item)
        else:
            self._pending.append((name, prefix or name))
        if kind is Kind.HOLDER or isinstance(self.descriptions.get(name), _Pickled):
            self._name_by_id[id(item)] = name
        return name

    def _expand(self, name: str, prefix: str) -> None:
        """Record the parts of a holder or compound, and describe it by their names."""
        item = self.items[name]
        is_module, is_table = isinstance(item, torch.nn.Module), prefix != name
        self._parts[name] = objects.parts_of(item)
        children = self._children[name] = {}
        for key, part in self._parts[name].items():
            if is_module and key.label in _MODULE_INTERNALS and _is_empty_table(part):
                # Each module has a dozen empty hook tables. Recording them would be most of the
                # work.
                self._empty_tables.append(part)
            elif is_module and key.label in _MODULE_TABLES:
                children[key] = self._add(f"{name}.{key.label}", part, prefix=name)
            elif not objects.is_derived(item, key):
                children[key] = self._add(_part_name(prefix, item, key, is_table), part)
        attributes = frozenset(pair for pair in children.items() if pair[0].is_attribute)
        ordered = tuple(pair for pair in children.items() if not pair[0].is_attribute)
        code = getattr(item, "__func__", item) if type(item) is types.MethodType else item
        identity: Any = code.__code__ if type(code) is types.FunctionType else type(item)
        self.descriptions[name] = identity, attributes, ordered


def _is_empty_table(part: Any) -> bool:
    return type(part) in (dict, OrderedDict, set) and not part


def _part_name(prefix: str, owner: Any, key: Key, is_table: bool) -> str:
    if isinstance(owner, Scope):
        is_class = isinstance(owner.owner, type)
        return f"{prefix}.{key.label}" if is_class else str(key.label)
    if isinstance(owner, types.CellType):
        return prefix.removesuffix(" (cell)")
    if isinstance(owner, types.FunctionType) and key.label != "__defaults__":
        return f"{key.label} (cell)"
    return f"{prefix}.{key.label}" if key.is_attribute or is_table else f"{prefix}[{key.label!r}]"


def _describe_leaf(item: Any) -> Any:
    cls = type(item)
    if issubclass(cls, torch.Tensor):
        if torch.nn.parameter.is_lazy(item) or item.is_nested:
            return id(item)
        shape = item.shape
        return (tuple(shape), item.dtype) if all(type(n) is int for n in shape) else DYNAMIC
    if issubclass(cls, py_sym_types):
        return DYNAMIC
    if issubclass(cls, (*_VALUES, torch.dtype, torch.device)):
        return cls, repr(item)
    if cls is types.GeneratorType and item.gi_frame:
        return id(item), item.gi_frame.f_lasti, repr(item.gi_frame.f_locals)
    if issubclass(cls, _PICKLED) and not (issubclass(cls, np.ndarray) and not item.flags.writeable):
        try:
            return _Pickled(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        except (TypeError, AttributeError, NotImplementedError, pickle.PicklingError):
            pass
    return id(item)
