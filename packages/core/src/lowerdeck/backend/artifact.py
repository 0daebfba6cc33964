"""A compiled model in its three states: in memory, saved to disk, and loaded for running."""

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
from lowerdeck.backend.streamed_files import StreamedFiles
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Port


@dataclass(frozen=True)
class Memory:
    """The memory that a compiled model needs, in bytes."""

    arena_bytes: int
    """The planned memory for activations and state."""
    scratch_bytes: int
    """The target's own working memory, in addition to the arena."""
    constant_bytes: int
    """The size of the weights and other constants."""


@dataclass(frozen=True)
class Artifact:
    """What a serializer produces: the bytes to save, and the facts that the report shows."""

    chunks: Sequence[bytes | memoryview]
    """The file's contents as consecutive buffers, so that weights need no further copy."""
    memory: Memory
    delegate_calls: int = 0
    """How many calls the file makes to the target."""
    kernel_calls: Mapping[str, int] = field(default_factory=dict)
    """How often the file calls each of the runtime's own kernels."""
    file_io: Sequence[FileTensor] = ()
    """The file's own inputs and outputs, for a format in which they can differ from the model's."""
    estimate: Estimate | None = None
    """The estimated cost of one call, if the backend has a cost model."""
    settings: Mapping[str, str | int | None] = field(default_factory=dict)
    """The build settings that a user needs in order to deploy or reproduce the file."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """For an artifact that is a folder, each file's contents by relative path, in place of
    `chunks`. Large files can be `StreamedFiles`.
    """
    companions: Mapping[str, Sequence[bytes | memoryview]] = field(default_factory=dict)
    """The chunks of further files, by suffix. Each is saved beside the main file, with its stem."""
    buffers: Sequence[Buffer] = ()
    """The main method's complete memory plan, if the backend has one, for the report's chart."""
    calls: Mapping[str, Sequence[Step | None]] = field(default_factory=dict)
    """For each method, the step that each instruction belongs to, if any. Profilers use this."""
    minimum_runtime: str | None = None
    """The name and oldest release of the runtime that runs the file, if it needs a runtime."""
    setup_code: Sequence[str] = ()
    """The lines of code that an application needs for this very file, such as a list of kernels."""

    @property
    def size(self) -> int:
        """The total size of all files, in bytes."""
        chunks = chain(self.chunks, *self.companions.values())
        return sum(map(len, chunks)) + StreamedFiles.of(self.files).size

    def paths(self, path: Path) -> list[Path]:
        """Return the paths that saving to `path` writes: `path`, and then each companion file."""
        if path.suffix in self.companions:
            raise LowerdeckError(
                f"Cannot write {path}: one of its companion files needs that name."
            )
        return [path, *(path.parent / (path.stem + suffix) for suffix in self.companions)]

    def save(self, path: Path) -> None:
        """Write the artifact to `path`. If writing fails, existing files are kept."""
        if self.files:
            save_folder(path, StreamedFiles.of(self.files))
            return
        contents = zip(self.paths(path), (self.chunks, *self.companions.values()), strict=True)
        # No existing file is replaced until all the new ones are written.
        with ExitStack() as stack:
            for destination, chunks in contents:
                file = stack.enter_context(replacing(destination))
                file.writelines(chunks)
                file.flush()


@dataclass(frozen=True)
class Description:
    """What a serializer reads from a saved file: its format, inputs, outputs and other facts."""

    format: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    details: Mapping[str, Any]
    """Further facts for `lowerdeck inspect`, as values that JSON can hold."""
    methods: Mapping[str, tuple[Sequence[Port], Sequence[Port]]] = field(default_factory=dict)
    """The inputs and outputs of each method, in a format that holds several. The fields `inputs`
    and `outputs` are those of the main method.
    """
    companions: Sequence[str] = ()
    """The suffixes of the files that the file needs beside it, such as its weights."""
    takes_stored_integers: bool = False
    """Whether `lowerdeck run`, given only integers, passes them to quantized inputs as they are and
    returns stored integers. If not, it reads them as real values, as it reads floats.
    """


class Session(Protocol):
    """A loaded file. Its state starts from the initial value, and carries over between runs."""

    @property
    def is_alive(self) -> bool:
        """Whether the session can still run. It cannot after its process has crashed."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Run on flat inputs and return flat outputs. Inputs that the model writes are updated."""
