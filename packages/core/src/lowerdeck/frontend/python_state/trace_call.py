"""Exports one call of a method, and records what the call does to the model's Python objects."""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.capture.export import Examples, export_module
from lowerdeck.frontend.python_state.export_fixes import ExportFixes, as_fake
from lowerdeck.frontend.python_state.model_copy import ModelCopy, module_of
from lowerdeck.frontend.python_state.objects import Leaf
from lowerdeck.frontend.python_state.snapshot import DYNAMIC, Snapshot
from lowerdeck.frontend.stored_tensors import is_dense

NUMBER_TYPES: dict[type, torch.dtype] = {
    int: torch.int64,
    torch.SymInt: torch.int64,
    float: torch.float64,
    torch.SymFloat: torch.float64,
    bool: torch.bool,
    torch.SymBool: torch.bool,
}
"""The type of the tensor that carries each kind of Python number."""


@dataclass(eq=False)
class CarriedNumber(Leaf):
    """A placeholder for a Python number that is state. The trace reads it from `tensor`."""

    tensor: torch.Tensor
    symbol: Any = None


@dataclass(eq=False)
class WriteOnly(Leaf):
    """A placeholder for an object that the traced call may replace or add to, but not read."""

    cls: type
    was_read: bool = False


class _Sink(Leaf):
    """What the model's code gets for a `WriteOnly`. It ignores writes and records reads."""

    def __init__(self, placeholder: WriteOnly) -> None:
        self.placeholder = placeholder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.placeholder.cls.__module__.partition(".")[0] != "torch":
            return self.placeholder.cls
        # If `isinstance` said that this is a tensor, native code would crash on it.
        self.placeholder.was_read = True
        return _Sink

    def _write(self, *args: Any) -> "_Sink":
        return self

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.placeholder.was_read = True
        raise TypeError("The model reads a value that an earlier call left.")

    append = appendleft = extend = insert = add = update = clear = __setitem__ = __iadd__ = _write
    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __ne__ = _read
    __hash__ = __repr__ = __format__ = __array__ = _read


@dataclass
class Call:
    """The result of tracing one call."""

    program: ExportedProgram = field(init=False)
    after: Snapshot = field(init=False)
    """The model's Python objects as the call left them."""
    assigned: list[str] = field(default_factory=list)
    """The names of the tensors and carried numbers that the call assigned.

    The program returns their new values in this order, after the model's own results.
    """
    aliased: set[str] = field(default_factory=set)
    """The names of tensors that share memory after the call, where one of them was assigned."""
    read_in_python: list[torch.Tensor] = field(default_factory=list)
    """The tensors whose elements the call read as Python numbers, which the trace has frozen."""


def trace_call(
    model_copy: ModelCopy,
    name: str,
    examples: Examples,
    dynamic_shapes: Any,
    carries: Callable[[Snapshot], list[str]],
) -> Call:
    """Trace a method from the current state of the model's copy, and leave that state unchanged.

    `carries` returns the names of the tensors and numbers in a snapshot whose new values are
    wanted.
    """
    method, call = model_copy.methods[name], Call()
    module = module_of(method)
    if method is module and isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
        # A graph module has no Python state, and export keeps its source lines only if it is the
        # root module.
        call.program = export_module(module, examples, dynamic_shapes)
        call.after = model_copy.snapshot()
        return call
    wrapper, fixes = _wrapper_around(module), ExportFixes(hides_constants=True)
    hides_constants = True

    @functools.wraps(method if isinstance(method, types.MethodType) else module.forward)
    def traced(*args: Any, **kwargs: Any) -> Any:
        nonlocal fixes
        module._parameters.update(wrapper._parameters)
        module._buffers.update(wrapper._buffers)
        before, fixes = model_copy.snapshot(), ExportFixes(hides_constants)
        try:
            given = _replace_placeholders(before)
            with fixes:
                result = pytree.tree_map(fixes.current, method(*args, **kwargs))
            if any(fixes.current(x) is not x for x in pytree.tree_leaves((args, kwargs))):
                raise TypeError("The model assigns an input's `.data`. Use `copy_` to write it.")
            call.after = model_copy.snapshot()
            if changed := _assigned_data(call.after, fixes):
                call.after.restore(changed)
                call.after = model_copy.snapshot()
        finally:
            before.restore()
        call.read_in_python = fixes.read_in_python
        new_values = _record_assignments(call, before, given, carries(call.after))
        return (result, new_values) if new_values else result

    wrapper.forward = traced
    try:
        call.program = export_module(wrapper, examples, dynamic_shapes)
    except LowerdeckError:
        if not fixes.hid_constants:
            raise
        # The model may branch on a hidden constant, which is sound unless its tensor is state.
        hides_constants = False
        call.program = export_module(wrapper, examples, dynamic_shapes)
    return call


def placeholder_of(item: Any) -> WriteOnly | None:
    """Return the `WriteOnly` that an item replaced during a traced call, if there is one."""
    return item.placeholder if type(item) is _Sink else None


def _wrapper_around(module: torch.nn.Module) -> torch.nn.Module:
    """Return a new root module for export, with this module's tensors and layers at their paths.

    Export mishandles buffers that its root assigns, and calls the root's hooks outside `forward`.
    """
    wrapper = torch.nn.Module()
    vars(wrapper).update(
        {k: v for k, v in vars(module).items() if issubclass(type(v), torch.Tensor)}
    )
    wrapper.training = module.training
    wrapper._parameters.update(module._parameters)
    wrapper._buffers.update(module._buffers)
    wrapper._modules.update(module._modules)
    wrapper._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return wrapper


def _replace_placeholders(before: Snapshot) -> dict[str, Any]:
    """Give the model a symbol for each `CarriedNumber` and a sink for each `WriteOnly`."""
    given: dict[str, Any] = {}
    for name, item in before.items.items():
        if type(item) is CarriedNumber:
            given[name] = item.symbol = item.tensor.detach().item()
        elif type(item) is WriteOnly:
            given[name] = _Sink(item)
    if given:
        before.restore(given)
    return given


def _assigned_data(snapshot: Snapshot, fixes: ExportFixes) -> dict[str, torch.Tensor]:
    """Return the new value of each tensor whose `.data` the call assigned."""
    tensors = snapshot.tensors().items()
    return {name: new for name, old in tensors if (new := fixes.current(old)) is not old}


def _record_assignments(
    call: Call, before: Snapshot, given: Mapping[str, Any], wanted: list[str]
) -> list[torch.Tensor]:
    """Fill in `call.assigned` and `call.aliased`, and return the new values."""
    after, new_values = call.after, []
    call.assigned, call.aliased = [], set()
    for name in wanted:
        item, description = after.items[name], after.descriptions[name]
        old = given[name] if name in given else before.items.get(name)
        if isinstance(item, torch.Tensor):
            is_same = item is old and description == before.descriptions[name]
            if is_same or description == DYNAMIC or not item.numel():
                continue
            new_values.append(item.clone())
        elif item is not old:
            new_values.append(torch.scalar_tensor(item, dtype=NUMBER_TYPES[type(item)]))
        else:
            continue
        call.assigned.append(name)
    if call.assigned:
        sharers = defaultdict(list)
        for name, tensor in after.tensors().items():
            if is_dense(tensor):
                sharers[as_fake(tensor).untyped_storage()].append(name)
        for names in sharers.values():
            if len(names) > 1 and not set(names).isdisjoint(call.assigned):
                call.aliased.update(names)
    return new_values
