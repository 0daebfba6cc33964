"""Calls Vela's native library. This module runs in a worker process.

It imports nothing slow, and of this backend only `errors`, so that the worker starts in
milliseconds.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowerdeck_ethosu.vela.errors import VelaError

_STANDARD_OUTPUT = 1
_MEMORY_FOR_ANY_GRAPH = 4 << 30
_MEMORY_PER_GRAPH_BYTE = 64
_LONGEST_TIMER_SECONDS = 1 << 20
_WALL_SECONDS_PER_PROCESSOR_SECOND = 1 if sys.platform == "win32" else 60
"""Scales the time limit to wall-clock time, which stops a Vela that hangs idle. Windows has no
timer for processor time, so there the wall-clock limit is the only one.
"""


class Request(NamedTuple):
    """One TOSA graph for Vela to compile, with its settings."""

    architecture: str
    tosa: bytes | bytearray
    system_ini: str
    options_ini: str
    processor_seconds: float
    """The processor time after which the worker ends itself."""


class Reply(NamedTuple):
    """Vela's result as plain values, since its own classes cannot be pickled."""

    commands: bytes
    constants: bytes
    scratch_bytes: int
    fast_scratch_bytes: int
    inputs: list[tuple[tuple[int, ...], int, int, int]]
    """The shape, bytes per element, address and memory region of each input."""
    outputs: list[tuple[tuple[int, ...], int, int, int]]
    cycles: int
    tables: dict[str, list[dict[str, str]]]
    printed: str
    """What Vela wrote to its standard output."""


def compile_graph(request: Request) -> Reply | VelaError:
    """Run Vela. Return an error if it refuses the graph; raise others, such as a failed import."""
    try:
        return _compile(request)
    except (RuntimeError, ValueError, MemoryError) as error:
        return VelaError(str(error).strip())


def ran_out_of_time(status: int | None, log: str) -> bool:
    """Return whether one of the timers of `_time_limit` ended the worker."""
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return True
    return status == 1 and "Timeout (" in log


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
        list(map(_placed_tensor, result.inputs)),
        list(map(_placed_tensor, result.outputs)),
        result.perf_report.totalCycles,
        {name: _rows(tables[name]) for name in ("source", "perf", "queue") if name in tables},
        printed,
    )


@contextlib.contextmanager
def _time_limit(processor_seconds: float) -> Iterator[None]:
    """End the process when the time is used up. Neither timer needs the GIL, which Vela holds."""
    seconds = min(processor_seconds, _LONGEST_TIMER_SECONDS)
    faulthandler.dump_traceback_later(seconds * _WALL_SECONDS_PER_PROCESSOR_SECOND, exit=True)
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
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_AS)
        allowed = size if most == resource.RLIM_INFINITY else min(size, most)
        resource.setrlimit(resource.RLIMIT_AS, (allowed, most))


def _placed_tensor(tensor: Any) -> tuple[tuple[int, ...], int, int, int]:
    return tuple(tensor.shape), tensor.element_size, tensor.address, tensor.region


def _rows(table: Any) -> list[dict[str, str]]:
    header = table.header
    return [dict(zip(header, row, strict=False)) for row in table.data]
