"""Keeps the objects of native runtimes in a worker process, so that a crash becomes an error.

All runtimes share one worker, since it imports torch and so takes seconds to start.
"""

import contextlib
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import ops, raw_bytes
from lowerdeck.worker import Worker

_handles = itertools.count()
_released: deque[int] = deque()
"""The handles of garbage-collected `Remote`s, whose objects the next call deletes."""
_objects: dict[int, object] = {}
"""In the worker, the object of each handle."""


class Remote:
    """An object that lives in a worker process, where a crash cannot end the user's process.

    The object is `factory(*args)`, and the worker must be able to import `factory`. Arguments and
    results are copied. An exception or a crash in the worker is raised as a `LowerdeckError`.
    """

    def __init__(
        self, factory: Callable[..., object], *args: Any, worker: Worker | None = None
    ) -> None:
        """Create the object in the worker that all runners share, or in `worker` for its life."""
        self._worker, self._handle = worker or Worker.shared("The runtime"), next(_handles)
        self._is_shared = worker is None
        self._request(factory, args)
        if self._is_shared:
            weakref.finalize(self, _released.append, self._handle)

    @property
    def is_alive(self) -> bool:
        """Whether the object still exists. A crash ends all objects in the worker."""
        return self._worker.is_alive

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the object, and return its result."""
        if not self.is_alive:
            raise LowerdeckError("The runtime's process has ended. Load the file again.")
        return self._request(method, args)

    def _request(self, action: Callable[..., object] | str, args: tuple[Any, ...]) -> Any:
        released = []
        with contextlib.suppress(IndexError):
            while self._is_shared:
                released.append(_released.popleft())
        result = self._worker.call(
            _perform, released, self._handle, action, args, pickler=_TensorPickler
        )
        if isinstance(result, ops.CheckFailedError):
            raise result
        return result


def _perform(
    released: list[int], handle: int, action: Callable[..., object] | str, args: tuple[Any, ...]
) -> Any:
    """Create an object in the worker, or call the method of it that `action` names."""
    for old in released:
        _objects.pop(old, None)
    if not isinstance(action, str):
        _objects[handle] = action(*args)
        return None
    try:
        return getattr(_objects[handle], action)(*args)
    except ops.CheckFailedError as error:
        # A failed check of the model is no failure of the runtime, and keeps its type.
        return error


def _rebuild_tensor(
    data: bytearray, dtype: torch.dtype, shape: list[int], order: list[int]
) -> torch.Tensor:
    # Vectorized kernels read a little past the end of their inputs.
    flat = torch.frombuffer(data + bytes(16), dtype=torch.uint8)[: len(data)]
    return flat.view(dtype).view(shape).permute(order)


class _TensorPickler(pickle.Pickler):
    """Sends a tensor's own elements, not its whole storage, and preserves channels-last order."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        is_channels_last = not obj.is_contiguous() and obj.is_contiguous(
            memory_format=torch.channels_last
        )
        stored = obj.detach().permute(0, 2, 3, 1) if is_channels_last else obj.detach()
        order = [0, 3, 1, 2] if is_channels_last else list(range(obj.dim()))
        return _rebuild_tensor, (bytearray(raw_bytes(stored)), obj.dtype, list(stored.shape), order)
