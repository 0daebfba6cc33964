"""A subprocess that calls functions for this process, so that a native crash becomes an error.

The subprocess imports this module, which therefore imports nothing slow, such as torch.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, TypeVar

from lowerdeck.errors import LowerdeckError

Result = TypeVar("Result")

_START = "import sys; sys.path[:] = sys.argv[1:]; from lowerdeck.worker import _serve; _serve()"
_LOG_LINES = 8

_running: set[Worker] = set()
_shared: dict[str, Worker] = {}
_starting = threading.RLock()
"""Delays a fork by another thread, which would inherit pipes that `_running` does not list yet."""


class WorkerCrashError(LowerdeckError):
    """A worker's process ended before it answered a call."""

    def __init__(
        self, message: str, status: int | None = None, log: str = "", was_first_call: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        """The exit status, or the negated signal number. None if it had ended before the call."""
        self.log = log
        """All that the worker printed during the call."""
        self.was_first_call = was_first_call
        """Whether the process was new, so that no earlier call can have caused the crash."""


class Worker:
    """A Python subprocess with this process's import path. Threads may share it.

    The worker is stopped when this process exits. On Linux that holds even if this process is
    killed while the worker runs native code. Elsewhere the worker ends when it finishes its call.
    In a fork of this process the worker appears to have ended, and keeps serving its owner.
    """

    def __init__(self, name: str) -> None:
        """Start a worker. `name` begins its error messages, as in "<name> crashed"."""
        self._name, self._owner = name, os.getpid()
        self._lock, self._has_been_called = threading.Lock(), False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (open for the worker's life)
        with _starting:
            watched, held = os.pipe()
            self._lifeline = os.fdopen(held, "wb", buffering=0)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    pass_fds=[watched] if sys.platform == "linux" else [],
                )
                _kill_when_closed(watched, self._process.pid)
            finally:
                os.close(watched)
            assert self._process.stdin
            assert self._process.stdout
            self._requests, self._replies = self._process.stdin, self._process.stdout
            _running.add(self)

    @staticmethod
    def shared(name: str) -> Worker:
        """Return this process's worker of that name, and start one if none is running."""
        with _starting:
            worker = _shared.get(name)
            if not (worker and worker.is_alive):
                worker = _shared[name] = Worker(name)
            return worker

    @property
    def is_alive(self) -> bool:
        """Whether the worker's process is running, and belongs to this process."""
        return self._owner == os.getpid() and self._process.poll() is None

    def call(
        self,
        function: Callable[..., Result],
        *args: Any,
        pickler: type[pickle.Pickler] = pickle.Pickler,
    ) -> Result:
        """Return the result of `function(*args)`, computed in the worker.

        The worker must be able to import `function`. `pickler` sends the arguments and the result.
        If the function raises, this raises a `LowerdeckError` that quotes the exception and the
        worker's last output. If the process ends, this raises a `WorkerCrashError`.
        """
        ended = WorkerCrashError(f"{self._name} has ended.")
        # A fork must not wait for the lock, since the thread that held it does not exist there.
        if self._owner != os.getpid():
            raise ended
        request = _pickled((function, args, pickler), pickler)
        with self._lock:
            if self not in _running:
                raise ended
            failure, result = self._exchange(request)
            if failure is not None:
                raise LowerdeckError(f"{self._name} failed: {failure}{_tail(self._read_log())}")
        return result  # type: ignore[no-any-return]

    def interrupt(self) -> None:
        """Kill the worker from another thread, so that a call in progress raises an error."""
        if self._owner == os.getpid():
            self._process.kill()

    def stop(self) -> None:
        """Kill the worker, and close its pipes."""
        if self._owner != os.getpid():
            return
        self._process.kill()
        self._process.wait()
        with _starting:
            _running.discard(self)
            for file in (self._requests, self._replies, self._lifeline, self._log):
                with contextlib.suppress(BrokenPipeError):
                    file.close()

    def _exchange(self, request: memoryview) -> tuple[str | None, Any]:
        is_first_call, self._has_been_called = not self._has_been_called, True
        if not is_first_call:
            self._log.seek(0)
            self._log.truncate()
        try:
            _send(self._requests, request)
            return pickle.load(self._replies)  # type: ignore[no-any-return]
        except (EOFError, OSError, pickle.UnpicklingError):
            status, log = self._process.wait(), self._read_log()
            self.stop()
            message = f"{self._name} crashed (exit status {status}).{_tail(log)}"
            raise WorkerCrashError(message, status, log, is_first_call) from None
        except BaseException:
            # After an interrupt, the reply would be taken for that of the next request.
            self.stop()
            raise

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _disown(self) -> None:
        """Let go of the pipes in a fork, without flushing half a request into them."""
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._requests, self._replies, self._lifeline):
            os.dup2(nowhere, pipe.fileno(), inheritable=False)
        os.close(nowhere)


def _serve() -> None:
    """Answer requests until the input ends. This is the worker's main loop."""
    # Whatever native code prints must go to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, pickler = pickle.load(sys.stdin.buffer)
        reply: tuple[str | None, Any]
        try:
            reply = None, function(*args)
        except Exception as error:
            reply = str(error) or type(error).__name__, None
        _send(replies, _pickled(reply, pickler))


def _pickled(message: object, pickler: type[pickle.Pickler]) -> memoryview:
    """Pickle a whole message, so that a failure leaves nothing half-written in a pipe."""
    buffer = io.BytesIO()
    pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getbuffer()


def _send(pipe: IO[bytes], message: memoryview) -> None:
    pipe.write(message)
    pipe.flush()


def _tail(log: str) -> str:
    return "".join(f"\n  {line}" for line in log.strip().splitlines()[-_LOG_LINES:])


def _kill_when_closed(read_end: int, pid: int) -> None:
    """Have Linux kill a process that holds a pipe's read end, once the write end is closed.

    A watching thread could not run while native code holds the GIL. And `PR_SET_PDEATHSIG` fires
    when the thread that started the child ends, though other threads still need the child.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


@atexit.register
def _stop_all() -> None:
    for worker in list(_running):
        worker.stop()


def _disown_all() -> None:
    _starting.release()
    for worker in _running:
        worker._disown()


if sys.platform != "win32":
    os.register_at_fork(
        before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown_all
    )
