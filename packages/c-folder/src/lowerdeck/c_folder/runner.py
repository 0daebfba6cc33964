"""Builds a folder with the host's C compiler, and runs it in the worker process."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import FunctionSession, Remote, Session
from lowerdeck.c_folder.manifest import Manifest
from lowerdeck.c_folder.plan import FIRST_CHECK_STATUS
from lowerdeck.ir.ops import CheckFailedError


class Host(NamedTuple):
    """What a backend adds to the host's build of a folder. `FolderFormat` explains the fields."""

    source: str
    on_load: Callable[[ctypes.CDLL], object] | None


# A quick build matters more than a quick run. Floats are never fused, so that all hosts agree.
_FLAGS = ("-std=c99", "-O1", "-ffp-contract=off")
_MESSAGE_LINES = 10
_JUNK = 0xCD

_builds: dict[tuple[bytes, Host], tuple[ctypes.CDLL, object]] = {}
"""The worker's loaded libraries, each with the result of its `on_load`, by the digest of the
sources. Opening the same folder again, as a reset does, then builds nothing.
"""


def open_session(folder: Path, contents: Manifest, host: Host) -> Session:
    """Build a folder in the worker, and return a session with an arena of its own."""
    remote = Remote(_LoadedModel, folder.resolve(), contents, _compiler(), host)
    return FunctionSession(
        contents.signature, lambda inputs: remote.call("run", inputs), lambda: remote.is_alive
    )


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not command or not shutil.which(command[0]):
        raise LowerdeckError(
            f"Running a folder of C needs a C compiler, and `{shlex.join(command)}` was not found; "
            "compiling the model needs none. Install GCC or Clang, or name one in CC."
        )
    return command


def _build(source: Path, host_source: str, compiler: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="lowerdeck-") as scratch:
        library = Path(scratch, "model.so")
        sources = [str(source)]
        if host_source:
            sources.append(str(Path(scratch, "host.c")))
            Path(sources[-1]).write_text(host_source, encoding="ascii")
        command = [*compiler, *_FLAGS, "-shared", "-fPIC", "-o", str(library), *sources, "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = "\n  ".join(done.stderr.splitlines()[:_MESSAGE_LINES])
            raise ValueError(f"its C does not build. Compile or copy it again.\n  {lines}")
        return ctypes.CDLL(str(library))


def _load(folder: Path, name: str, compiler: list[str], host: Host) -> ctypes.CDLL:
    digest = hashlib.sha256(shlex.join([name, *compiler]).encode())
    for path in sorted(folder.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    key = digest.digest(), host
    if key not in _builds:
        library = _build(folder / f"{name}.c", host.source, compiler)
        _builds[key] = library, host.on_load(library) if host.on_load else None
    return _builds[key][0]


class _LoadedModel:
    """A built folder and one arena for it. It lives in the worker, since C code can crash."""

    def __init__(self, folder: Path, contents: Manifest, compiler: list[str], host: Host) -> None:
        self._library, self._contents = _load(folder, contents.name, compiler, host), contents
        # torch aligns its memory to 64 bytes. The junk exposes C that reads what it never wrote.
        self._arena = torch.full((contents.arena_bytes,), _JUNK, dtype=torch.uint8)
        self._call("init", ctypes.c_size_t(contents.arena_bytes))

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the outputs, and then the inputs that the model updates, as views of the arena."""
        signature = self._contents.signature
        ports = [port for port in (*signature.inputs, *signature.outputs) if port.type]
        views = []
        for port, offset in zip(ports, self._contents.offsets, strict=True):
            assert port.type
            shape, stored = port.type.max_shape, self._arena[offset : offset + port.type.max_bytes]
            shape = (shape[0], *shape[2:], shape[1]) if port.channels_last else shape
            views.append(stored.view(port.type.dtype).view(shape))
        for view, given in zip(views, inputs, strict=False):
            view.copy_(given)
        self._call("run")
        return [*views[len(inputs) :], *(views[index] for index in signature.updates)]

    def _call(self, function: str, *arguments: object) -> None:
        name = f"{self._contents.name}_{function}"
        status = getattr(self._library, name)(ctypes.c_void_p(self._arena.data_ptr()), *arguments)
        if 0 <= FIRST_CHECK_STATUS - status < len(self._contents.check_messages):
            raise CheckFailedError(self._contents.check_messages[FIRST_CHECK_STATUS - status])
        if status < 0:
            raise ValueError(f"{name} refuses its arena. Compile or copy the folder again.")
        if status:
            raise ValueError(
                f"{name} stopped at call {status}, {self._contents.calls[status - 1]}. Look for an "
                "index out of range or an integer division by zero, and reset any state."
            )
