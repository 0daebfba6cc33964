"""Starts `runner.cpp`, on this machine or under QEMU, and speaks its protocol."""

import itertools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch

from lowerdeck.ir import raw_bytes
from lowerdeck.pte import schema
from phone import builds, protocol

Source = Literal["file", "mapping", "buffer"]
SOURCES: tuple[Source, ...] = ("file", "mapping", "buffer")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")


@dataclass(frozen=True)
class Settings:
    """A processor and a build of the runtime. The defaults are those of Android and iOS."""

    cpu: str = "x86_64"
    """`x86_64`, or an Arm core that QEMU knows, such as `cortex-a76`."""
    release: str = "1.5.1"
    weight_cache: bool = True
    shared_workspace: bool = True
    thread_pool: bool = False
    qemu_options: tuple[str, ...] = ("-L", str(ARM_LIBRARIES))

    def __str__(self) -> str:
        switches = ("weight_cache", "shared_workspace", "thread_pool")
        return "-".join([self.cpu, self.release, *(name for name in switches if vars(self)[name])])

    @property
    def architecture(self) -> str:
        return "x86_64" if self.cpu == "x86_64" else "aarch64"

    @property
    def emulator(self) -> list[str]:
        """The words that go before a command to run it on this processor."""
        qemu = ["qemu-aarch64", *self.qemu_options, "-cpu", self.cpu]
        return [] if self.cpu == "x86_64" else qemu

    def command(self) -> list[str]:
        if not builds.has_libraries(self.release):
            return builds.bindings_command(self.release)
        switches = (self.weight_cache, self.shared_workspace, self.thread_pool)
        arguments = [str(int(switch)) for switch in switches]
        runner = builds.build_runner(self.release, self.architecture)
        return [*self.emulator, str(runner), *arguments]


class Phone:
    """A process of the runtime. As in an app, all the files that it opens share a weight cache.

    A request that fails, or that crashes the process, raises `RuntimeError` with the runtime's log.
    """

    tunables = "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"
    """Makes glibc fill freed memory with junk, so that reading it gives a wrong result."""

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

    def request(self, *fields: protocol.Field) -> protocol.Reader:
        """Send a request, raise if its reply has an error status, and return the rest."""
        assert self._process.stdin
        assert self._process.stdout
        self._log.seek(0)
        self._log.truncate()
        reply = protocol.Reader(self._process.stdout)
        try:
            protocol.write(self._process.stdin, fields)
            status = reply.number()
        except (BrokenPipeError, EOFError):
            ending = f"crashed with status {self._process.wait()}"
            raise RuntimeError(f"The runtime {ending}.\n{self._read_log()}") from None
        if status:
            raise RuntimeError(f"The runtime gave error {status:#x}.\n{self._read_log()}")
        return reply

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (open for the process's life)
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"GLIBC_TUNABLES": self.tunables},
        )

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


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
        """Call a method `repeats` times, and return the last call's flat outputs.

        Inputs that the method writes are updated in place.
        """
        reply = self.phone.request("run", self.handle, method, repeats, *protocol.fields_of(inputs))
        outputs, afterwards = reply.values(), reply.values()
        for given, written in zip(inputs, afterwards, strict=True):
            if isinstance(given, torch.Tensor) and raw_bytes(given) != raw_bytes(written):
                given.detach().copy_(written)
        return outputs
