"""A Python subprocess that answers over pipes, and does not outlive the process that started it."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

_FIND_MODULES = "import sys; sys.path[:] = sys.argv[1:]; "

_running: set["ChildProcess"] = set()
_starting = threading.RLock()
"""Holds off a fork by another thread, which would inherit pipes that `_running` lacks as yet."""


class ChildProcess:
    """Runs Python `code` on this process's import path. Any thread may use it, one at a time.

    The child is stopped when this process exits. On Linux that holds even if this process is
    killed while the child is in native code. Elsewhere the child must end at the end of its input.
    A fork of this process finds the child ended, and leaves it to its owner.
    """

    def __init__(self, code: str, log: IO[bytes] | int = subprocess.DEVNULL) -> None:
        self._owner = os.getpid()
        with _starting:
            watched, held = os.pipe()
            self._lifeline = os.fdopen(held, "wb", buffering=0)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _FIND_MODULES + code, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[watched] if sys.platform == "linux" else [],
                )
                _kill_when_closed(watched, self._process.pid)
            finally:
                os.close(watched)
            assert self._process.stdin
            assert self._process.stdout
            self.requests: IO[bytes] = self._process.stdin
            self.replies: IO[bytes] = self._process.stdout
            _running.add(self)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def wait(self) -> int:
        """The exit status, which is the negated number of the signal if one ended the child."""
        return self._process.wait()

    def stop(self) -> None:
        if self._owner != os.getpid():
            return
        self._process.kill()
        self._process.wait()
        with _starting:
            _running.discard(self)
            for pipe in (self.requests, self.replies, self._lifeline):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()

    def _disown(self) -> None:
        """Let go of the pipes in a fork, without flushing half a request into them."""
        with Path(os.devnull).open("r+b") as nowhere:
            for pipe in (self.requests, self.replies, self._lifeline):
                os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)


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
    for child in list(_running):
        child.stop()


def _disown_all() -> None:
    _starting.release()
    for child in _running:
        child._disown()


if sys.platform != "win32":
    os.register_at_fork(
        before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown_all
    )
