"""Builds a folder with the host's C compiler and the stand-ins, and runs it in the worker."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import FunctionSession, Remote, Runner, Session
from lowerdeck.errors import FormatError
from lowerdeck.ir.ops import CheckFailedError
from lowerdeck_hifi import manifest
from lowerdeck_hifi.calls import FIRST_CHECK_STATUS
from lowerdeck_hifi.manifest import Manifest

# A quick build matters more than a quick run. Floats are never fused, so that all hosts agree.
_FLAGS = ("-std=c99", "-O1", "-ffp-contract=off")
_MESSAGE_LINES = 10
_JUNK = 0xCD

_libraries: dict[bytes, ctypes.CDLL] = {}
"""In the worker, by the digest of the sources, so that a reset or a check builds nothing."""


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not command or not shutil.which(command[0]):
        raise LowerdeckError(
            f"Running a HiFi folder needs a C compiler, and `{shlex.join(command)}` was not found; "
            "compiling the model needs none. Install GCC or Clang, or name one in CC."
        )
    return command


def _build(folder: Path, name: str, compiler: list[str]) -> ctypes.CDLL:
    digest = hashlib.sha256(shlex.join([name, *compiler]).encode())
    for path in sorted(folder.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    if digest.digest() not in _libraries:
        with tempfile.TemporaryDirectory(prefix="lowerdeck-") as scratch:
            library = Path(scratch, "model.so")
            arguments = ["-shared", "-fPIC", "-o", str(library), str(folder / f"{name}.c"), "-lm"]
            done = subprocess.run(
                [*compiler, *_FLAGS, *arguments], capture_output=True, text=True, errors="replace"
            )
            if done.returncode:
                lines = "\n  ".join(done.stderr.splitlines()[:_MESSAGE_LINES])
                raise ValueError(f"its C does not build. Compile or copy it again.\n  {lines}")
            _libraries[digest.digest()] = ctypes.CDLL(str(library))
    return _libraries[digest.digest()]


class _Loaded:
    """One arena. It lives in the worker, since C can crash."""

    def __init__(self, folder: Path, contents: Manifest, compiler: list[str]) -> None:
        self._library, self._contents = _build(folder, contents.name, compiler), contents
        # torch aligns its memory to 64 bytes. Nothing may depend on what an arena starts with.
        self._arena = torch.full((contents.arena_bytes,), _JUNK, dtype=torch.uint8)
        self._call("init", ctypes.c_size_t(contents.arena_bytes))

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor] | CheckFailedError:
        """The outputs, and then the inputs that the model writes. All are views of the arena.

        A failed check is returned, since the worker would report it as a fault of the runtime.
        """
        signature = self._contents.signature
        ports = [port for port in (*signature.inputs, *signature.outputs) if port.type]
        places = []
        for port, offset in zip(ports, self._contents.offsets, strict=True):
            assert port.type
            shape, stored = port.type.max_shape, self._arena[offset : offset + port.type.max_bytes]
            shape = (shape[0], *shape[2:], shape[1]) if port.channels_last else shape
            places.append(stored.view(port.type.dtype).view(shape))
        for place, given in zip(places, inputs, strict=False):
            place.copy_(given)
        try:
            self._call("run")
        except CheckFailedError as error:
            return error
        return [*places[len(inputs) :], *(places[index] for index in signature.updates)]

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


def _open(folder: Path) -> Session:
    contents = manifest.read(folder)
    if contents is None:
        raise FormatError(f"{folder} has no {manifest.FILE_NAME}. Compile or copy it again.")
    remote = Remote(_Loaded, folder.resolve(), contents, _compiler())

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] | CheckFailedError = remote.call("run", inputs)
        if isinstance(results, CheckFailedError):
            raise results
        return results

    return FunctionSession(contents.signature, run, lambda: remote.is_alive)


RUNNER = Runner("hifi-host", _open, lambda found: found.format == manifest.FORMAT)
