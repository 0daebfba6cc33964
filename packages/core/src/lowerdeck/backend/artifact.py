"""The compiled file: in memory, on disk, and loaded."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from lowerdeck.backend.destination import replacing
from lowerdeck.backend.estimate import Estimate
from lowerdeck.backend.file_io import FileTensor
from lowerdeck.backend.folder import save_folder
from lowerdeck.backend.memory import Buffer
from lowerdeck.backend.partition import Step
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Port


@dataclass(frozen=True)
class Memory:
    arena_bytes: int
    """Planned memory for activations and state."""
    scratch_bytes: int
    """Working memory of the target itself, beside the arena."""
    constant_bytes: int


@dataclass(frozen=True)
class Artifact:
    chunks: Sequence[bytes | memoryview]
    """The file's bytes in pieces, so that weights are not copied once more."""
    memory: Memory
    delegate_calls: int = 0
    kernel_calls: Mapping[str, int] = field(default_factory=dict)
    """How often each of the runtime's own kernels is called."""
    file_io: Sequence[FileTensor] = ()
    """What the file itself takes and gives, for a format that is no drop-in for the model."""
    estimate: Estimate | None = None
    settings: Mapping[str, str | int | None] = field(default_factory=dict)
    """What the file was built for or with, where a user needs that to deploy or reproduce it."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """In place of `chunks`, for an artifact that is a folder: the contents by relative path."""
    companions: Mapping[str, Sequence[bytes | memoryview]] = field(default_factory=dict)
    """Files that are saved beside this one, under its name: their chunks by their suffix."""
    buffers: Sequence[Buffer] = ()
    """The main method's memory plan, if the backend has all of it, for the report's chart."""
    calls: Mapping[str, Sequence[Step | None]] = field(default_factory=dict)
    """For a profiler: the step that each of a method's instructions is part of, if any."""
    minimum_runtime: str | None = None
    """The name and oldest release of the runtime that runs the file, if it needs one."""

    @property
    def size(self) -> int:
        return sum(map(len, chain(self.chunks, self.files.values(), *self.companions.values())))

    def paths(self, path: Path) -> list[Path]:
        """What saving to `path` writes: that, and then each companion."""
        if path.suffix in self.companions:
            raise LowerdeckError(f"Cannot write {path}: a file that goes with it has that name.")
        return [path, *(path.parent / (path.stem + suffix) for suffix in self.companions)]

    def save(self, path: Path) -> None:
        if self.files:
            save_folder(path, self.files)
            return
        contents = zip(self.paths(path), (self.chunks, *self.companions.values()), strict=True)
        # No file takes its place until all are written.
        with ExitStack() as stack:
            for destination, chunks in contents:
                file = stack.enter_context(replacing(destination))
                file.writelines(chunks)
                file.flush()


@dataclass(frozen=True)
class Description:
    """What a saved file says of itself."""

    format: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    details: Mapping[str, Any]
    """Further facts for `lowerdeck inspect`, ready for JSON."""
    methods: Mapping[str, tuple[Sequence[Port], Sequence[Port]]] = field(default_factory=dict)
    """In a format with several, the inputs and outputs of each. Those above are the main one's."""
    companions: Sequence[str] = ()
    """The suffixes of the files that the file needs beside it, such as its weights."""


class Session(Protocol):
    """A loaded file. State starts from its initial value, and carries over between runs."""

    @property
    def is_alive(self) -> bool:
        """False once the process that held it has crashed."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Flat inputs to flat outputs. Inputs that the model writes are updated in place."""
