"""Exports one call of a replica's method, and records what the call does to its Python objects."""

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
from lowerdeck.frontend.python_state.export_fixes import TensorTracker, as_fake
from lowerdeck.frontend.python_state.model_copy import Replica, module_of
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
    """Stands for a Python number that the traced call reads from a tensor, as a symbol."""

    tensor: torch.Tensor
    symbol: Any = None


@dataclass(eq=False)
class WriteOnly(Leaf):
    """Stands for an object that the traced call may replace or add to, but not read."""

    cls: type
    was_read: bool = False


class _Sink(Leaf):
    """What the model's code sees of a `WriteOnly`."""

    def __init__(self, marker: WriteOnly) -> None:
        self.marker = marker

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.marker.cls.__module__.partition(".")[0] != "torch":
            return self.marker.cls
        # Native code that `isinstance` had told this is a tensor would crash on it.
        self.marker.was_read = True
        return _Sink

    def _write(self, *args: Any) -> "_Sink":
        return self

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.marker.was_read = True
        raise TypeError("The model reads a value that an earlier call left.")

    append = appendleft = extend = insert = add = update = clear = __setitem__ = __iadd__ = _write
    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __ne__ = _read
    __hash__ = __repr__ = __format__ = __array__ = _read


@dataclass
class Call:
    """One traced call."""

    program: ExportedProgram = field(init=False)
    after: Snapshot = field(init=False)
    assigned: list[str] = field(default_factory=list)
    """The tensors and carried numbers that it assigned. The program returns their new values, in
    this order, after the model's own results."""
    aliased: set[str] = field(default_factory=set)
    """The tensors that it left sharing memory with another, of which one was assigned."""
    read_in_python: list[torch.Tensor] = field(default_factory=list)


def trace_call(
    replica: Replica,
    name: str,
    examples: Examples,
    dynamic_shapes: Any,
    carries: Callable[[Snapshot], list[str]],
) -> Call:
    """Trace a method from the replica's present state, which it leaves as it is.

    `carries` names the tensors and numbers of a snapshot whose new values are wanted.
    """
    method, call = replica.methods[name], Call()
    module = module_of(method)
    if method is module and isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
        # A graph has no Python state, and export keeps its source lines only if it is the root.
        call.program = export_module(module, examples, dynamic_shapes)
        call.after = replica.snapshot()
        return call
    shell, tracker = _shell_around(module), TensorTracker(hides_constants=True)
    hides_constants = True

    @functools.wraps(method if isinstance(method, types.MethodType) else module.forward)
    def traced(*args: Any, **kwargs: Any) -> Any:
        nonlocal tracker
        module._parameters.update(shell._parameters)
        module._buffers.update(shell._buffers)
        before, tracker = replica.snapshot(), TensorTracker(hides_constants)
        try:
            given = _replace_markers(before)
            with tracker:
                result = pytree.tree_map(tracker.current, method(*args, **kwargs))
            if any(tracker.current(x) is not x for x in pytree.tree_leaves((args, kwargs))):
                raise TypeError("The model assigns an input's `.data`. Use `copy_` to write it.")
            call.after = replica.snapshot()
            if changed := _assigned_data(call.after, tracker):
                call.after.restore(changed)
                call.after = replica.snapshot()
        finally:
            before.restore()
        call.read_in_python = tracker.read_in_python
        new_values = _record_assignments(call, before, given, carries(call.after))
        return (result, new_values) if new_values else result

    shell.forward = traced
    try:
        call.program = export_module(shell, examples, dynamic_shapes, stands_for=module)
    except LowerdeckError:
        if not tracker.hid_constants:
            raise
        # The model may branch on such a number, which is sound unless its tensor is state.
        hides_constants = False
        call.program = export_module(shell, examples, dynamic_shapes, stands_for=module)
    return call


def marker_of(item: Any) -> WriteOnly | None:
    """The marker that an item of a traced call stands for."""
    return item.marker if type(item) is _Sink else None


def _shell_around(module: torch.nn.Module) -> torch.nn.Module:
    """A root for export with the module's tensors and layers, under the same paths.

    Export mishandles buffers that its root assigns, and calls the root's hooks outside `forward`.
    """
    shell = torch.nn.Module()
    vars(shell).update({k: v for k, v in vars(module).items() if issubclass(type(v), torch.Tensor)})
    shell.training = module.training
    shell._parameters.update(module._parameters)
    shell._buffers.update(module._buffers)
    shell._modules.update(module._modules)
    shell._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return shell


def _replace_markers(before: Snapshot) -> dict[str, Any]:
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


def _assigned_data(snapshot: Snapshot, tracker: TensorTracker) -> dict[str, torch.Tensor]:
    tensors = snapshot.tensors().items()
    return {name: new for name, old in tensors if (new := tracker.current(old)) is not old}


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
