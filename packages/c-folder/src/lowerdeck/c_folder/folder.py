"""Assembles the files of a C folder, and recognizes and opens a saved one."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lowerdeck.backend import (
    Artifact,
    Buffer,
    Compilation,
    Description,
    Memory,
    Session,
    Signature,
    StreamedFiles,
)
from lowerdeck.c_folder import manifest
from lowerdeck.c_folder.accessors import Accessor, accessors_of
from lowerdeck.c_folder.constants import ConstantTable, Escaped, Text
from lowerdeck.c_folder.library import Library
from lowerdeck.c_folder.plan import FIRST_CHECK_STATUS, Plan
from lowerdeck.c_folder.runner import Host, open_session
from lowerdeck.c_folder.selftest import Tolerance, write_self_test
from lowerdeck.c_folder.source import write_source
from lowerdeck.c_folder.syntax import fill, layer_label
from lowerdeck.errors import FormatError


@dataclass(frozen=True)
class FolderFormat:
    """One backend's kind of C folder. Its methods are what a `Serializer` and a `Runner` need."""

    name: str
    """The name of the format, which tells this backend's folders from those of others."""
    on_load: Callable[[ctypes.CDLL], object] | None = None
    """A function that is given the host's build of a folder before `NAME_init` runs, for example
    to connect a simulator in place of a driver. It runs once for each build, in the worker process,
    so it must be importable there. Its result is kept alive as long as the build.
    """
    host_source: str = ""
    """C that only the host's build has, such as a definition of the functions of a driver."""
    takes_stored_integers: bool = False
    """The value of `Description.takes_stored_integers` for such a folder."""

    def write(
        self,
        compilation: Compilation,
        plan: Plan,
        library: Library,
        tolerance: Tolerance,
        details: Mapping[str, Any] | None = None,
    ) -> Artifact:
        """Return the folder for the plan of the method `forward`.

        `details` are further facts for `lowerdeck inspect` to show, and must be JSON data.
        """
        method, name = compilation.module.methods["forward"], compilation.options["name"]
        accessors, constants = accessors_of(name, method, plan), ConstantTable(plan.alignment)
        # Writing the source is what fills the table of constants.
        source = write_source(name, plan, library, constants)
        memory = Memory(plan.activation_bytes, plan.scratch_bytes, constants.total_bytes)
        updated = [index for index, each in enumerate(accessors) if each.is_updated]
        contents = manifest.Manifest(
            self.name,
            name,
            Signature(method.inputs, method.outputs, updates=updated),
            offsets=[each.offset for each in accessors],
            arena_bytes=plan.arena_bytes,
            calls=[f"{call.function} for {layer_label(call.origin)}" for call in plan.calls],
            details={
                "target": compilation.target.name,
                **(details or {}),
                **asdict(memory),
                "kernel_calls": dict(sorted(plan.call_counts.items())),
            },
            check_messages=plan.check_messages,
        )
        self_test = write_self_test(compilation, accessors, plan.alignment, tolerance)
        files: dict[str, str | Text] = {
            **library.files,
            f"{name}.h": _write_header(compilation, plan, library, accessors),
            f"{name}.c": source,
            f"{name}_constants.h": constants.to_text(),
            f"{name}_self_test.c": self_test,
            "CMakeLists.txt": fill("CMakeLists.txt", name=name, library=library.cmake),
            manifest.FILE_NAME: contents.to_text(),
        }
        return Artifact(
            [],
            memory,
            kernel_calls=plan.call_counts,
            file_io=[each.for_report() for each in accessors],
            settings=compilation.options,
            buffers=_with_scratch(plan),
            files=StreamedFiles({path: _encoded(text) for path, text in files.items()}),
        )

    def describe(self, folder: Path) -> Description | None:
        """Return what a saved folder holds, or None if it is of another format."""
        contents = manifest.read(folder, self.name)
        if contents is None:
            return None
        signature, details = contents.signature, {"name": contents.name, **contents.details}
        return Description(
            self.name,
            signature.inputs,
            signature.outputs,
            details,
            takes_stored_integers=self.takes_stored_integers,
        )

    def accepts(self, description: Description) -> bool:
        """Return whether a description is that of a folder in this format."""
        return description.format == self.name

    def open(self, folder: Path) -> Session:
        """Build a saved folder with the host's C compiler, and return a session that runs it."""
        contents = manifest.read(folder, self.name)
        if contents is None:
            raise FormatError(f"{folder} has no {manifest.FILE_NAME}. Compile or copy it again.")
        return open_session(folder, contents, Host(self.host_source, self.on_load))


def _encoded(text: str | Text) -> list[bytes | Escaped]:
    parts: Text = [text] if isinstance(text, str) else text
    return [part.encode("ascii") if isinstance(part, str) else part for part in parts]


def _with_scratch(plan: Plan) -> list[Buffer]:
    """Return what takes up the arena over time, for the report's chart."""
    scratch = Buffer(plan.scratch_bytes, 0, 0, is_persistent=True, offset=plan.activation_bytes)
    return [*plan.buffers, *[scratch] * bool(scratch.size)]


def _write_header(
    compilation: Compilation, plan: Plan, library: Library, accessors: Sequence[Accessor]
) -> str:
    name = compilation.options["name"]
    return fill(
        "model.h",
        name=name,
        NAME=name.upper(),
        target=compilation.target.name,
        scheme=compilation.scheme.name if compilation.scheme else "float32",
        alignment=plan.alignment,
        first_check_status=FIRST_CHECK_STATUS,
        activation_bytes=plan.activation_bytes,
        scratch_bytes=plan.scratch_bytes,
        accessors="".join(each.declaration() for each in accessors),
        declarations=library.declarations,
    )
