"""Keeps native runtimes in a worker process, so that a crash becomes an error.

One worker serves the whole process, since starting it imports torch and takes seconds.
"""

from __future__ import annotations

import io
import itertools
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

import torch

from lowerdeck.backend.child import ChildProcess
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import ops, raw_bytes

_LOG_LINES = 8
_START = "from lowerdeck.backend.worker import serve; serve()"


def _rebuild_tensor(
    data: bytearray, dtype: torch.dtype, shape: list[int], order: list[int]
) -> torch.Tensor:
    # Vectorized kernels read a little past the end of their inputs.
    flat = torch.frombuffer(data + bytes(16), dtype=torch.uint8)[: len(data)]
    return flat.view(dtype).view(shape).permute(order)


class _Pickler(pickle.Pickler):
    """Sends only a tensor's own elements, and keeps channels-last tensors so."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        is_channels_last = not obj.is_contiguous() and obj.is_contiguous(
            memory_format=torch.channels_last
        )
        stored = obj.detach().permute(0, 2, 3, 1) if is_channels_last else obj.detach()
        order = [0, 3, 1, 2] if is_channels_last else list(range(obj.dim()))
        return _rebuild_tensor, (bytearray(raw_bytes(stored)), obj.dtype, list(stored.shape), order)


def _pickled(message: object) -> memoryview:
    """The whole message, so that a failure to pickle leaves nothing half-written in a pipe."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getbuffer()


def _send(pipe: IO[bytes], message: memoryview) -> None:
    pipe.write(message)
    pipe.flush()


class _Worker:
    def __init__(self) -> None:
        self.released: list[int] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (open for the worker's life)
        weakref.finalize(self, self._log.close)
        self.process = ChildProcess(_START, self._log)

    def request(self, handle: int, action: Callable[..., Any] | str, args: tuple[Any, ...]) -> Any:
        released, self.released = self.released, []
        self._log.seek(0)
        self._log.truncate()
        message = _pickled((released, handle, action, args))
        try:
            _send(self.process.requests, message)
            failure, result = pickle.load(self.process.replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            self.process.stop()
            raise LowerdeckError(
                f"The runtime crashed (exit status {status}).{self._log_tail()}"
            ) from None
        except BaseException:
            # After an interrupt, its reply would be taken for the next request's.
            self.process.stop()
            raise
        if isinstance(failure, ops.CheckFailedError):
            raise failure
        if failure:
            raise LowerdeckError(f"{failure}{self._log_tail()}")
        return result

    def _log_tail(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "".join(f"\n  {line}" for line in lines[-_LOG_LINES:])


_lock = threading.Lock()
_handles = itertools.count()
_shared: _Worker | None = None


def _renew_lock() -> None:
    """In a fork, the thread that held the lock is gone, and would never release it."""
    global _lock
    _lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)


class Remote:
    """An object that lives in the worker. `factory` must be importable there."""

    def __init__(self, factory: Callable[..., object], *args: Any) -> None:
        global _shared
        with _lock:
            if _shared is None or not _shared.process.is_alive:
                _shared = _Worker()
            self._worker, self._handle = _shared, next(_handles)
            self._worker.request(self._handle, factory, args)
        weakref.finalize(
            self, lambda worker, handle: worker.released.append(handle), self._worker, self._handle
        )

    @property
    def is_alive(self) -> bool:
        return self._worker.process.is_alive

    def call(self, method: str, *args: Any) -> Any:
        with _lock:
            if not self.is_alive:
                raise LowerdeckError("The runtime's process has ended. Load the file again.")
            return self._worker.request(self._handle, method, args)


def serve() -> None:
    """The worker's main loop."""
    # Whatever the runtime prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    objects: dict[int, object] = {}
    reply: tuple[ops.CheckFailedError | str | None, Any]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        released, handle, action, args = pickle.load(sys.stdin.buffer)
        for old in released:
            objects.pop(old, None)
        try:
            if isinstance(action, str):
                reply = None, getattr(objects[handle], action)(*args)
            else:
                objects[handle], reply = action(*args), (None, None)
        except ops.CheckFailedError as error:
            reply = error, None
        except Exception as error:
            reply = f"The runtime failed: {error}", None
        _send(replies, _pickled(reply))
