"""Starts `runner.cpp`, on this machine or under QEMU, and speaks its protocol."""

import itertools
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch

from lowerdeck.ir import raw_bytes
from lowerdeck.pte import schema
from phone.builds import build_runner

Source = Literal["file", "mapping", "buffer"]
SOURCES: tuple[Source, ...] = ("file", "mapping", "buffer")

_NUMBER, _FLOAT = struct.Struct("<q"), struct.Struct("<d")


@dataclass(frozen=True)
class Settings:
    """A processor, and a build of the runtime. The defaults are those of Android and iOS."""

    cpu: str = "x86_64"
    """Or an Arm core that QEMU knows, such as `cortex-a76`."""
    release: str = "1.5.1"
    weight_cache: bool = True
    shared_workspace: bool = True
    thread_pool: bool = False

    def command(self) -> list[str]:
        switches = (self.weight_cache, self.shared_workspace, self.thread_pool)
        arguments = [str(int(switch)) for switch in switches]
        if self.cpu == "x86_64":
            return [str(build_runner(self.release, "x86_64")), *arguments]
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", self.cpu]
        return [*emulator, str(build_runner(self.release, "aarch64")), *arguments]


class Phone:
    """One process. As in an app, all the files that it opens share the weight cache.

    A request that fails, or that crashes the process, raises `RuntimeError` with the runtime's log.
    """

    def __init__(self, settings: Settings, launcher: Sequence[str] = ()) -> None:
        self.settings = settings
        self._command = [*launcher, *settings.command()]
        self._handles = itertools.count()
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._log.close()

    def open(self, path: Path, source: Source = "file", share_arenas: bool = False) -> "Module":
        """Construct a `Module`, with the `.ptd` beside the file if there is one."""
        if self._process.poll() is not None:
            self.__exit__()
            self._start()
        weights = path.with_suffix(schema.WEIGHTS_SUFFIX)
        handle = next(self._handles)
        paths = str(path), str(weights) if weights.exists() else ""
        self.request("open", handle, *paths, source, share_arenas)
        return Module(self, handle)

    def request(self, *fields: str | int | float | memoryview) -> None:
        """Send a request, and read the status with which its reply begins."""
        assert self._process.stdin
        self._log.truncate(0)
        self._process.stdin.writelines(map(_encode, fields))
        self._process.stdin.flush()
        if status := self._read_number():
            raise RuntimeError(f"The runtime gave error {status:#x}.\n{self._read_log()}")

    def read_values(self) -> list[Any]:
        return [self._read_value() for _ in range(self._read_number())]

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (open for the process's life)
        # glibc then fills freed memory with junk, so that reading it gives a wrong result.
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment | {"MALLOC_PERTURB_": "165"},
        )

    def _read(self, size: int) -> bytes:
        assert self._process.stdout
        data = self._process.stdout.read(size)
        if len(data) < size:
            status = self._process.wait()
            raise RuntimeError(f"The runtime crashed with status {status}.\n{self._read_log()}")
        return data

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _read_number(self) -> int:
        return int(_NUMBER.unpack(self._read(_NUMBER.size))[0])

    def _read_bytes(self) -> bytes:
        return self._read(self._read_number())

    def _read_list(self) -> list[int]:
        return [self._read_number() for _ in range(self._read_number())]

    def _read_value(self) -> Any:
        match self._read_bytes():
            case b"tensor":
                return self._read_tensor()
            case b"str":
                return self._read_bytes().decode()
            case b"int":
                return self._read_number()
            case b"bool":
                return bool(self._read_number())
            case b"float":
                return _FLOAT.unpack(self._read(_FLOAT.size))[0]
        return None

    def _read_tensor(self) -> torch.Tensor:
        dtype = schema.DTYPES[self._read_number()]
        shape, order, data = self._read_list(), self._read_list(), bytearray(self._read_bytes())
        if not data:
            return torch.empty(shape, dtype=dtype)
        stored = torch.frombuffer(data, dtype=dtype).view([shape[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(len(order))])


@dataclass(frozen=True)
class Module:
    """A C++ `Module` in a phone's process."""

    phone: Phone
    handle: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.close()

    def close(self) -> None:
        self.phone.request("close", self.handle)

    def load(self, method: str) -> None:
        self.phone.request("load", self.handle, method)

    def run(self, method: str, *inputs: Any, repeats: int = 1) -> list[Any]:
        """The flat outputs of the last of `repeats` calls. Written inputs are updated in place."""
        fields = [field for value in inputs for field in _fields_of(value)]
        self.phone.request("run", self.handle, method, repeats, len(inputs), *fields)
        outputs, afterwards = self.phone.read_values(), self.phone.read_values()
        for given, written in zip(inputs, afterwards, strict=True):
            if isinstance(given, torch.Tensor) and raw_bytes(given) != raw_bytes(written):
                given.detach().copy_(written)
        return outputs


def _fields_of(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return [type(value).__name__, *([] if value is None else [value])]
    is_channels_last = not value.is_contiguous() and value.is_contiguous(
        memory_format=torch.channels_last
    )
    order = schema.CHANNELS_LAST if is_channels_last else list(range(value.dim()))
    layout = [value.dim(), *value.shape, value.dim(), *order]
    data = raw_bytes(value.detach().permute(order))
    return ["tensor", schema.SCALAR_TYPES[value.dtype], *layout, data]


def _encode(field: str | int | float | memoryview) -> bytes:
    if isinstance(field, int):
        return _NUMBER.pack(field)
    if isinstance(field, float):
        return _FLOAT.pack(field)
    data = field.encode() if isinstance(field, str) else bytes(field)
    return _NUMBER.pack(len(data)) + data
