"""Keeps Vela in a process of its own, since on some graphs it crashes, hangs or takes all memory.

Core's worker would not do: it imports torch, and a crash there ends the user's loaded programs.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time

from lowerdeck import LowerdeckError
from lowerdeck.backend import ChildProcess
from lowerdeck_ethosu.vela_server import (
    WALL_SECONDS_PER_PROCESSOR_SECOND,
    Reply,
    Request,
    VelaError,
)

_START = "from lowerdeck_ethosu.vela_server import serve; serve()"


class TimeLimitError(LowerdeckError):
    """Vela used up its time. This is no `VelaError`, since a search for the cause takes as long."""


class _CrashError(VelaError):
    pass


_lock = threading.Lock()
_shared: ChildProcess | None = None


def run(request: Request) -> Reply:
    global _shared
    with _lock:
        if _shared and _shared.is_alive:
            # A crash may come of memory that an earlier graph spoiled, so a new process decides.
            with contextlib.suppress(_CrashError):
                return _ask(_shared, request)
        if _shared:
            _shared.stop()
        _shared = ChildProcess(_START)
        return _ask(_shared, request)


def _ask(child: ChildProcess, request: Request) -> Reply:
    start = time.monotonic()
    try:
        pickle.dump(request, child.requests, pickle.HIGHEST_PROTOCOL)
        child.requests.flush()
        reply: Reply | Exception = pickle.load(child.replies)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        status = child.wait()
        child.stop()
        if _was_timed_out(status, time.monotonic() - start, request.processor_seconds):
            raise TimeLimitError(
                f"Vela did not finish within its time limit of {request.processor_seconds:g} s. "
                'Allow it more processor time with `options={"vela_time_limit": SECONDS}`, or '
                "compile a smaller graph: fewer time steps in a call, or the model in parts."
            ) from None
        raise _CrashError(f"Vela crashed (exit status {status}).") from None
    except BaseException:
        # After an interrupt, its reply would be taken for the next request's.
        child.stop()
        raise
    if isinstance(reply, Exception):
        raise reply
    return reply


def _was_timed_out(status: int, wall_seconds: float, limit: float) -> bool:
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return True
    return status == 1 and wall_seconds >= limit * WALL_SECONDS_PER_PROCESSOR_SECOND


def _renew_lock() -> None:
    """In a fork, the thread that held the lock is gone, and would never release it."""
    global _lock
    _lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
