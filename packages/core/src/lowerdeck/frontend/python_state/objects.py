"""Reads, refills and copies the Python objects that a model is made of.

A *holder* is an object that can change in place: a module, a list, a dict, a closure's cell or a
plain object. A *compound* is immutable, and is rebuilt when one of its parts changes: a tuple, a
bound method or a closure. Everything else is a *leaf*, which is never taken apart.
"""

import argparse
import builtins
import contextlib
import copy
import enum
import functools
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch


class Key(NamedTuple):
    """The attribute name, or else the index or dict key, of one part of a holder or compound."""

    is_attribute: bool
    label: Hashable


Parts = dict[Key, Any]


class Leaf:
    """The base class of Lowerdeck's own placeholder objects, which are always leaves."""


@dataclass(eq=False)
class Scope:
    """Some variables of a Python module or of a class, treated as one holder."""

    owner: dict[str, Any] | type
    names: Collection[str]

    def variables(self) -> dict[str, Any]:
        """Return those of the variables that exist, as they are when no tracer is at work.

        During each trace, `torch.fx` sets every global that `torch.fx.wrap` names to a new wrapper.
        If that is the name of a built-in function, it adds the global.
        """
        owner = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        found = {}
        for name in filter(owner.__contains__, self.names):
            found[name] = owner[name]
            while _is_tracers_wrapper(found[name]):
                found[name] = found[name].__wrapped__
            if found[name] is not owner[name] and found[name] is vars(builtins).get(name):
                del found[name]
        return found


def _is_tracers_wrapper(item: Any) -> bool:
    if type(item) is not types.FunctionType or not hasattr(item, "__wrapped__"):
        return False
    return item.__code__.co_filename == torch.fx.wrap.__code__.co_filename


class Kind(enum.Enum):
    LEAF = enum.auto()
    HOLDER = enum.auto()
    COMPOUND = enum.auto()


CONTAINERS = (OrderedDict, dict, list, deque, set)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_COMPOUNDS = (
    tuple,
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    functools.partial,
    weakref.ref,
)
_LEAVES = (Leaf, torch.Tensor, torch.jit.ScriptModule, type, enum.Enum, str, int, float)
# A recurrent layer derives these from its parameters whenever those are replaced.
_DERIVED_BY_RNN = ("_flat_weights", "_flat_weight_refs")
_CELL = Key(True, "cell_contents")

_Result = TypeVar("_Result")


def _cached(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    """Cache a function of a class, as a model has thousands of objects of only a few classes."""
    return functools.lru_cache(maxsize=1024)(function)


@_cached
def kind_of(cls: type) -> Kind:
    """Classify a type. Objects of torch and of the standard library, such as locks, are leaves."""
    if issubclass(cls, _LEAVES):
        return Kind.LEAF
    if issubclass(cls, _COMPOUNDS):
        return Kind.COMPOUND
    if issubclass(cls, (torch.nn.Module, Scope, types.CellType, *CONTAINERS, *_NAMESPACES)):
        return Kind.HOLDER
    package = str(cls.__module__).partition(".")[0]
    if package in ("torch", "numpy") or package in sys.stdlib_module_names:
        return Kind.LEAF
    has_attributes = cls.__dictoffset__ or _slots(cls)
    return Kind.HOLDER if has_attributes and not issubclass(cls, types.ModuleType) else Kind.LEAF


@_cached
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def parts_of(item: Any) -> Parts:
    """Return the items and attributes of a holder or a compound."""
    cls: Any = type(item)
    if kind_of(cls) is Kind.COMPOUND:
        return _compound_parts(item)
    if cls is Scope:
        return {Key(True, name): part for name, part in item.variables().items()}
    parts: Parts = {}
    if cls is types.CellType:
        with contextlib.suppress(ValueError):
            parts[_CELL] = item.cell_contents
        return parts
    if isinstance(item, dict):
        pairs = OrderedDict.items(item) if isinstance(item, OrderedDict) else dict.items(item)
        parts = {Key(False, label): part for label, part in list(pairs)}
    elif isinstance(item, CONTAINERS):
        parts = {Key(False, index): part for index, part in enumerate(list(item))}
    if cls.__dictoffset__:
        parts |= {Key(True, name): part for name, part in list(vars(item).items())}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):
            parts[Key(True, name)] = slot.__get__(item)
    return parts


def is_derived(holder: Any, key: Key) -> bool:
    """Return whether torch derives this attribute from others, so that it is not state."""
    return key.label in _DERIVED_BY_RNN and isinstance(holder, torch.nn.RNNBase)


def _compound_parts(item: Any) -> Parts:
    if isinstance(item, tuple):
        return {Key(False, index): part for index, part in enumerate(item)}
    if isinstance(item, types.FunctionType):
        cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
        return {Key(True, "__defaults__"): item.__defaults__} | {
            Key(True, name): cell for name, cell in cells
        }
    if isinstance(item, functools.partial):
        return {Key(True, name): getattr(item, name) for name in ("func", "args", "keywords")}
    if isinstance(item, weakref.ref):
        return {Key(True, "target"): item()} if type(item) is weakref.ref else {}
    return {Key(True, "__self__"): item.__self__}


def have_same_parts(first: Parts, second: Parts) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


def rebuilt(compound: Any, parts: Parts) -> Any:
    """Return a copy of a compound with these parts, or the compound itself if it has them."""
    if have_same_parts(parts, _compound_parts(compound)):
        return compound
    values = list(parts.values())
    cls: Any = type(compound)
    if cls is torch.Size and any(isinstance(value, Leaf) for value in values):
        return tuple(values)
    if isinstance(compound, tuple):
        return cls._make(values) if hasattr(cls, "_make") else cls(values)
    if cls is types.MethodType:
        return cls(compound.__func__, *values)
    if cls is types.BuiltinMethodType:
        return getattr(values[0], compound.__name__)
    if cls is weakref.ref:
        return compound if values[0] is None else cls(*values)
    if cls is types.FunctionType:
        defaults, *cells = values
        new: Any = cls(
            compound.__code__, compound.__globals__, compound.__name__, defaults, tuple(cells)
        )
        new.__kwdefaults__ = compound.__kwdefaults__
    else:
        function, args, keywords = values
        new = functools.partial(function, *args, **keywords)
    vars(new).update(vars(compound))
    return new


def refill(holder: Any, parts: Parts) -> None:
    """Make a holder contain exactly these parts, without running any code of its class."""
    old = parts_of(holder)
    if have_same_parts(old, parts):
        return
    if base := next((base for base in CONTAINERS if isinstance(holder, base)), None):
        _refill_items(base, holder, {k.label: v for k, v in parts.items() if not k.is_attribute})
    for key in old.keys() - parts.keys():
        if key.is_attribute:
            _set_attribute(holder, str(key.label))
    for key, part in parts.items():
        if key.is_attribute and (key not in old or old[key] is not part):
            _set_attribute(holder, str(key.label), part)


def _refill_items(base: Any, container: Any, items: dict[Hashable, Any]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for label, item in items.items():
            base.__setitem__(container, label, item)
    else:
        (base.update if base is set else base.extend)(container, items.values())


def _set_attribute(holder: Any, name: str, *value: Any) -> None:
    """Set an attribute, or delete it if no value is given."""
    owner = holder.owner if isinstance(holder, Scope) else holder
    if isinstance(owner, type | types.CellType):
        setattr(owner, name, *value) if value else delattr(owner, name)
    elif slot := _slots(type(owner)).get(name):
        slot.__set__(owner, *value) if value else slot.__delete__(owner)
    else:
        variables = owner if isinstance(holder, Scope) else vars(owner)
        variables.update({name: value[0]}) if value else variables.pop(name)


class Copier:
    """Copies holders and compounds. Tensors become new objects over the same memory."""

    def __init__(self, shared: Collection[int]) -> None:
        """`shared` has the `id` of each object that must not be copied."""
        self._shared = shared
        # Each original is kept alive so that its `id` is not reused, and each copy so that weak
        # references to it stay valid.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, item: Any) -> Any:
        cls = type(item)
        kind = kind_of(cls)
        if (kind is Kind.LEAF and not issubclass(cls, torch.Tensor)) or id(item) in self._shared:
            return item
        if id(item) in self._copies:
            return self._copies[id(item)][1]
        if kind is Kind.COMPOUND:
            new = rebuilt(item, self._copy_parts(item))
        elif kind is Kind.LEAF:
            is_lazy = torch.nn.parameter.is_lazy(item)
            new = item if is_lazy else with_attributes_of(item, item.detach())
        else:
            new = _blank(item)
        self._copies[id(item)] = item, new
        if kind is Kind.HOLDER and new is not item and (parts := self._copy_parts(item)):
            refill(new, parts)
        return new

    def _copy_parts(self, item: Any) -> Parts:
        return {key: self.copy(part) for key, part in parts_of(item).items()}


def _blank(holder: Any) -> Any:
    """Return a new holder of the same class, or the holder itself if it cannot be copied."""
    cls: Any = type(holder)
    if cls in (dict, OrderedDict, list, set, types.CellType):
        return cls()
    # A copy's finalizer would release what the original still uses.
    if hasattr(cls, "__del__"):
        return holder
    try:
        if isinstance(holder, CONTAINERS + _NAMESPACES):
            return copy.copy(holder)
        return object.__new__(cls) if parts_of(holder) else holder
    except Exception:
        return holder


def with_attributes_of(original: Any, data: torch.Tensor) -> torch.Tensor:
    """Return `data` with the attributes of `original`, and as a parameter if that is one."""
    if type(data) is not torch.Tensor:
        is_parameter = isinstance(original, torch.nn.Parameter)
        return torch.nn.Parameter(data, original.requires_grad) if is_parameter else data
    if issubclass(type(original), torch.nn.Parameter):
        data = torch.Tensor._make_subclass(type(original), data, original.requires_grad)
    vars(data).update(vars(original))
    return data
