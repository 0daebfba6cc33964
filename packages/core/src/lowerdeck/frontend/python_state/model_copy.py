"""A private copy of the user's modules, which is traced and run instead of them.

Export swaps a module's weights for fake tensors while it traces, and `forward` may change any
attribute. Those changes happen to the copy. It shares the tensors' memory, so it costs little.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lowerdeck.frontend.capture.export import TORCH_LOCK
from lowerdeck.frontend.integer_weights import IntegerWeight, read_integer_weight
from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.eager_control_flow import EagerControlFlow
from lowerdeck.frontend.python_state.fake_quantizers import freeze_fake_quantizers
from lowerdeck.frontend.python_state.snapshot import Snapshot
from lowerdeck.frontend.python_state.user_code import UserCode
from lowerdeck.frontend.stored_tensors import MemoryKey, is_dense, memory_key
from lowerdeck.ir import State

_COPIED_BUFFER_BYTES = 16 << 20
_COPIED_PARAMETER_BYTES = 4 << 10


class ModelCopy:
    """Copies of some modules and bound methods, as they were when `compile` was called."""

    methods: dict[str, Callable[..., Any]]
    initial: Snapshot
    states: Mapping[MemoryKey, State]
    """The tensors that the model was found to write, with their values at compile time."""
    integer_weights: dict[MemoryKey, IntegerWeight]
    """The parts of each quantized tensor, by the float tensor that is traced in its place."""

    def __init__(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self.code = UserCode(Snapshot(_as_roots(methods)).items.values())
        self._outer = self.code.outer_variables()
        outer_items = Snapshot(self._outer).items.values()
        self._copier = objects.Copier(shared={id(item) for item in outer_items})
        self.methods = {name: self._copier.copy(method) for name, method in methods.items()}
        self._roots = _as_roots(self.methods) | self._outer
        self.states, self.integer_weights = {}, {}
        self._quantized: dict[str, torch.Tensor] = {}
        self.initial = self._traceable_snapshot()

    def _traceable_snapshot(self) -> Snapshot:
        """Return a snapshot with fake quantizers frozen, and floats for quantized tensors."""
        with TORCH_LOCK:
            given = self.snapshot()
            floats: dict[int, torch.Tensor] = {}
            for name, tensor in given.tensors().items():
                if id(tensor) not in floats and (weight := read_integer_weight(tensor)):
                    data = weight.real().to(tensor.dtype)
                    self.integer_weights[memory_key(data)] = weight
                    floats[id(tensor)] = torch.nn.Parameter(data, requires_grad=False)
                if id(tensor) in floats:
                    self._quantized[name] = tensor
            try:
                if floats:
                    given.restore({name: floats[id(x)] for name, x in self._quantized.items()})
                is_changed = freeze_fake_quantizers(given.items) or floats
                return self.snapshot() if is_changed else given
            finally:
                given.restore()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._roots)

    @contextlib.contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undo all changes on exit, since globals and class attributes are the user's own."""
        with TORCH_LOCK:
            before = self.snapshot()
            try:
                yield
            finally:
                before.restore()

    @contextlib.contextmanager
    def in_initial_state(self, held: dict[State, torch.Tensor]) -> Iterator[None]:
        """Within this context, `call` runs the methods starting from their state at compile time.

        `held` has the working tensor of each state, and missing ones are added to it.
        """
        copies: dict[MemoryKey, torch.Tensor] = {}
        substitutes = {}
        for name, tensor in self.initial.tensors().items():
            if not is_dense(tensor):
                continue
            key = memory_key(tensor)
            if state := self.states.get(key):
                if state not in held:
                    held[state] = torch.empty_like(tensor.detach()).copy_(state.initial)
                data = held[state]
            else:
                # A code path that export did not take may write other tensors, so those are copied
                # too, unless they are large.
                is_weight = isinstance(tensor, torch.nn.Parameter)
                limit = _COPIED_PARAMETER_BYTES if is_weight else _COPIED_BUFFER_BYTES
                data = tensor.detach().clone() if tensor.nbytes <= limit else tensor
            substitutes[name] = copies.setdefault(
                key, objects.with_attributes_of(tensor, data.detach())
            )
        with self.undoing_changes():
            self.initial.restore(substitutes | self._quantized, copy=True)
            yield

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        """Run a method eagerly."""
        # Under a function mode, `nn.TransformerEncoder` computes padded positions as export does.
        with torch.no_grad(), EagerControlFlow(), torch.compiler.set_stance("force_eager"):
            return self.methods[name](*args, **kwargs)


def module_of(method: Callable[..., Any]) -> torch.nn.Module:
    """Return the module that a method is bound to, or the argument itself if it is a module."""
    module = method.__self__ if isinstance(method, types.MethodType) else method
    assert isinstance(module, torch.nn.Module)
    return module


def _as_roots(methods: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    modules = {name: module_of(method) for name, method in methods.items()}
    is_one_module = len(set(map(id, modules.values()))) == 1
    return {"self" if is_one_module else name: module for name, module in modules.items()}
