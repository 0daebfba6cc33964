"""A private copy of the user's modules, which is traced and run in their place.

Export swaps a module's weights for fake tensors while it traces, and `forward` may change any
attribute. The copy takes all of that. It shares the tensors' memory, so it costs little.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from lowerdeck.frontend.capture.export import TORCH_LOCK
from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.snapshot import Snapshot
from lowerdeck.frontend.python_state.user_code import UserCode
from lowerdeck.frontend.stored_tensors import Placement, is_dense, placement
from lowerdeck.ir import State

_COPIED_BUFFER_BYTES = 16 << 20
_COPIED_PARAMETER_BYTES = 4 << 10


class Replica:
    """Copies of some modules and bound methods, as they were when they were compiled."""

    methods: dict[str, Callable[..., Any]]
    initial: Snapshot
    states: Mapping[Placement, State]
    """The tensors that import found to be written, with their values at that time."""

    def __init__(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self.code = UserCode(Snapshot(_as_roots(methods)).items.values())
        self._outer = self.code.outer_variables()
        outer_items = Snapshot(self._outer).items.values()
        self._copier = objects.Copier(shared={id(item) for item in outer_items})
        self.methods = {name: self._copier.copy(method) for name, method in methods.items()}
        self._roots = _as_roots(self.methods) | self._outer
        self.initial = self.snapshot()
        self.states = {}

    def snapshot(self) -> Snapshot:
        return Snapshot(self._roots)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Undo every change afterwards, since globals and the like are the user's own."""
        with TORCH_LOCK:
            before = self.snapshot()
            try:
                yield
            finally:
                before.restore()

    @contextlib.contextmanager
    def from_the_start(self, held: dict[State, torch.Tensor]) -> Iterator[None]:
        """Within this, `call` runs the methods from the state that they were compiled in.

        `held` gets the tensor that stands for each state that it lacks.
        """
        copies: dict[Placement, torch.Tensor] = {}
        substitutes = {}
        for name, tensor in self.initial.tensors().items():
            if not is_dense(tensor):
                continue
            key = placement(tensor)
            if state := self.states.get(key):
                if state not in held:
                    held[state] = torch.empty_like(tensor.detach()).copy_(state.initial)
                data = held[state]
            else:
                # A path that export did not take may write others. Weights are too large to copy.
                is_weight = isinstance(tensor, torch.nn.Parameter)
                limit = _COPIED_PARAMETER_BYTES if is_weight else _COPIED_BUFFER_BYTES
                data = tensor.detach().clone() if tensor.nbytes <= limit else tensor
            substitutes[name] = copies.setdefault(key, objects.like(tensor, data.detach()))
        with self.borrowed():
            self.initial.restore(substitutes, copy=True)
            yield

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        """Run a method eagerly."""
        # Under a function mode, `nn.TransformerEncoder` computes padded positions as export does.
        with torch.no_grad(), BaseTorchFunctionMode(), torch.compiler.set_stance("force_eager"):
            return self.methods[name](*args, **kwargs)


def module_of(method: Callable[..., Any]) -> torch.nn.Module:
    """A module itself, or the one that a method is bound to."""
    module = method.__self__ if isinstance(method, types.MethodType) else method
    assert isinstance(module, torch.nn.Module)
    return module


def _as_roots(methods: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    modules = {name: module_of(method) for name, method in methods.items()}
    is_one_module = len(set(map(id, modules.values()))) == 1
    return {"self" if is_one_module else name: module for name, module in modules.items()}
