"""Keeps Vela in a process of its own, since on some graphs it crashes or takes all memory.

That process imports this module alone. So it imports nothing slow, and starts in milliseconds.
Core's worker would not do: it imports torch, and a crash there ends the user's loaded programs.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, NamedTuple

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from lowerdeck_ethosu.vela_process import serve; serve()"
)
_STANDARD_OUTPUT = 1
_MEMORY_FOR_ANY_GRAPH = 4 << 30
_MEMORY_PER_GRAPH_BYTE = 64


class VelaError(Exception):
    """Vela failed on a graph. Its words name nothing of the model."""


class _CrashError(VelaError):
    pass


class Request(NamedTuple):
    architecture: str
    tosa: bytes | bytearray
    system_ini: str
    options_ini: str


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


class _Process:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._child = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(self._stop)

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def ask(self, request: Request) -> Reply:
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump(request, self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()
            reply: Reply | Exception = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._child.wait()
            self._stop()
            raise _CrashError(f"Vela crashed (exit status {status}).") from None
        except BaseException:
            # After an interrupt, its reply would be taken for the next request's.
            self._stop()
            raise
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        if self._owner == os.getpid():
            self._child.kill()
            with contextlib.suppress(BrokenPipeError), self._child:
                pass


_lock = threading.Lock()
_shared: _Process | None = None


def run(request: Request) -> Reply:
    global _shared
    with _lock:
        if _shared and _shared.is_alive:
            # A crash may come of memory that an earlier graph spoiled, so a new process decides.
            with contextlib.suppress(_CrashError):
                return _shared.ask(request)
        _shared = _Process()
        return _shared.ask(request)


def serve() -> None:
    """The main loop of Vela's process."""
    replies = os.fdopen(os.dup(_STANDARD_OUTPUT), "wb")
    # Vela writes warnings from C++, which must not get among the replies.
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
    result = regor.compile(
        request.architecture, request.tosa, "TOSA", request.system_ini, request.options_ini
    )
    return Reply(
        result.command_stream,
        result.read_only.data,
        result.scratch.size,
        result.scratch_fast.size,
        list(map(_end, result.inputs)),
        list(map(_end, result.outputs)),
        result.perf_report.totalCycles,
        {name: _rows(table) for name, table in result.opt_database.tables.items()},
    )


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
