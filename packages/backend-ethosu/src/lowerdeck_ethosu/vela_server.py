"""The main loop of Vela's own process, and the messages that it exchanges.

That process imports this module alone. So it imports nothing slow, and starts in milliseconds.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

_STANDARD_OUTPUT = 1
_MEMORY_FOR_ANY_GRAPH = 4 << 30
_MEMORY_PER_GRAPH_BYTE = 64
_LONGEST_TIMER_SECONDS = 1 << 20
WALL_SECONDS_PER_PROCESSOR_SECOND = 1 if sys.platform == "win32" else 60
"""Ends a Vela that hangs idle. On Windows, which cannot time the processor, it is the limit."""


class VelaError(Exception):
    """Vela failed on a graph. Its words name nothing of the model."""


class Request(NamedTuple):
    architecture: str
    tosa: bytes | bytearray
    system_ini: str
    options_ini: str
    processor_seconds: float
    """The process ends itself after this much."""


class Reply(NamedTuple):
    """Vela's result in plain values, which its own classes are not."""

    commands: bytes
    constants: bytes
    scratch_bytes: int
    fast_scratch_bytes: int
    inputs: list[tuple[tuple[int, ...], int, int, int]]
    """Each one's shape, bytes per element, address and region."""
    outputs: list[tuple[tuple[int, ...], int, int, int]]
    cycles: int
    tables: dict[str, list[dict[str, str]]]
    printed: str
    """What Vela wrote to its standard output."""


def serve() -> None:
    replies = os.fdopen(os.dup(_STANDARD_OUTPUT), "wb")
    # Vela prints from C++, which must not get among the replies.
    os.dup2(sys.stderr.fileno(), _STANDARD_OUTPUT)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_answer(pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _answer(request: Request) -> Reply | Exception:
    try:
        return _compile(request)
    except (RuntimeError, ValueError, MemoryError) as error:
        return VelaError(str(error).strip())
    except Exception as error:
        return error


def _compile(request: Request) -> Reply:
    from ethosu import regor

    _limit_memory(_MEMORY_FOR_ANY_GRAPH + _MEMORY_PER_GRAPH_BYTE * len(request.tosa))
    with tempfile.TemporaryFile() as log, _time_limit(request.processor_seconds):
        os.dup2(log.fileno(), _STANDARD_OUTPUT)
        result = regor.compile(
            request.architecture, request.tosa, "TOSA", request.system_ini, request.options_ini
        )
        _flush_native_output()
        log.seek(0)
        printed = log.read().decode(errors="replace")
    tables = result.opt_database.tables
    return Reply(
        result.command_stream,
        result.read_only.data,
        result.scratch.size,
        result.scratch_fast.size,
        list(map(_end, result.inputs)),
        list(map(_end, result.outputs)),
        result.perf_report.totalCycles,
        {name: _rows(tables[name]) for name in ("source", "perf", "queue") if name in tables},
        printed,
    )


@contextlib.contextmanager
def _time_limit(processor_seconds: float) -> Iterator[None]:
    """End the process when the time is used up. Neither timer needs the GIL, which Vela holds."""
    seconds = min(processor_seconds, _LONGEST_TIMER_SECONDS)
    faulthandler.dump_traceback_later(seconds * WALL_SECONDS_PER_PROCESSOR_SECOND, exit=True)
    if sys.platform != "win32":
        # The parent may have passed the signal on as ignored or blocked.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 0)


def _flush_native_output() -> None:
    import ctypes

    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)


def _limit_memory(size: int) -> None:
    """Only Linux holds a process to such a limit."""
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_AS)
        allowed = size if most == resource.RLIM_INFINITY else min(size, most)
        resource.setrlimit(resource.RLIMIT_AS, (allowed, most))


def _end(tensor: Any) -> tuple[tuple[int, ...], int, int, int]:
    return tuple(tensor.shape), tensor.element_size, tensor.address, tensor.region


def _rows(table: Any) -> list[dict[str, str]]:
    header = table.header
    return [dict(zip(header, row, strict=False)) for row in table.data]
