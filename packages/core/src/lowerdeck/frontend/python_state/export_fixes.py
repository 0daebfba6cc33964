"""Corrects the tensor operations that export gets wrong, while a model is traced.

Export does not see reads and writes of `.data`. It also makes fake tensors only for parameters and
buffers. On any other tensor it executes simple arithmetic for real, which would write the user's
memory, and would freeze a number that is read from state.
"""

import re
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_READS_ELEMENTS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_(\.\w+)?|__i(add|sub|mul|div|truediv|floordiv)__|__setitem__")


def as_fake(tensor: torch.Tensor) -> torch.Tensor:
    """Return a traced fake tensor that aliases this tensor's memory."""
    return tensor if isinstance(tensor, FakeTensor) else torch.ops.aten.alias.default(tensor)


def _is_real(item: Any) -> bool:
    return type(item) in (torch.Tensor, torch.nn.Parameter)


class ExportFixes(TorchFunctionMode):
    """Intercepts `.data`, and calls on real tensors, during one trace."""

    read_in_python: list[torch.Tensor]
    """The real tensors whose elements may be frozen in the trace, and so must not be state."""
    hid_constants = False
    """Whether a number that export computed from a real tensor was hidden from the model."""

    def __init__(self, hides_constants: bool) -> None:
        super().__init__()
        self.read_in_python = []
        self._hides_constants = hides_constants
        self._assigned: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def current(self, item: Any) -> Any:
        """Return the tensor that was last assigned to `item.data`, or else the item itself."""
        return self._assigned[id(item)][1] if id(item) in self._assigned else item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        is_data = getattr(func, "__self__", None) is torch._C.TensorBase.data
        if is_data and func.__name__ == "__set__":
            self._assigned[id(args[0])] = args[0], as_fake(self.current(args[1])).detach()
            return None
        if self._assigned:
            args, kwargs = pytree.tree_map(self.current, (args, kwargs))
        if is_data:
            return as_fake(args[0]).detach()
        if real := [item for item in (*args, *kwargs.values()) if _is_real(item)]:
            return self._call_on_real(func, args, kwargs, real)
        return func(*args, **kwargs)

    def _call_on_real(self, func: Any, args: Any, kwargs: Any, real: list[torch.Tensor]) -> Any:
        """Redirect writes from real tensors to fakes, and hide or note constants read from them."""
        if _is_real(target := kwargs.get("out")):
            func(*args, **kwargs | {"out": as_fake(target)})
            return target
        if args and _is_real(args[0]) and _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            result = func(fake := as_fake(args[0]), *args[1:], **kwargs)
            return args[0] if result is fake else result
        result = func(*args, **kwargs)
        is_constant = isinstance(result, FakeTensor) and result.constant is not None
        if is_constant and self._hides_constants:
            result.constant, self.hid_constants = None, True
        elif is_constant or func in _READS_ELEMENTS:
            self.read_in_python += real
        return result
