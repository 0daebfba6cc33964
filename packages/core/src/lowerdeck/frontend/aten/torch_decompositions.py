"""Runs torch's own decomposition of one operator, and reports each call that it makes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Observer = Callable[[OpOverload, Sequence[Any], Mapping[str, Any], Any], None]


@functools.cache
def _table() -> Mapping[Any, Callable[..., Any]]:
    # The public table is this one plus every composite operator, and takes a second to build.
    from torch._decomp import _core_aten_decompositions_post_autograd

    return _core_aten_decompositions_post_autograd()


def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes `op` from simpler operators, or None if torch has none.

    The function itself may return NotImplemented for some arguments.
    """
    return op.decompose if op._can_decompose() else _table().get(op)


class _Observed(TorchDispatchMode):
    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with _disable_current_modes():
            self._observe(func, args, kwargs or {}, result)
        return result


def run_on_fakes(
    function: Callable[[], Any], fake_mode: FakeTensorMode, observe: Observer | None = None
) -> Any:
    """Call a function of fake tensors. `observe` sees each operator call and its result."""
    # With autograd's dispatch skipped, composite operators such as `linear` are seen undecomposed.
    with fake_mode, enable_python_dispatcher(), torch._C._AutoDispatchBelowAutograd():
        if observe is None:
            return function()
        with _Observed(observe):
            return function()
