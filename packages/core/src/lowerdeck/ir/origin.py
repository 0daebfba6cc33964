"""Where in the user's model a node came from, for diagnostics and the user's `precision` keys."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import PurePath

_FRAME = re.compile(
    r'File "(?P<file>.+)", line (?P<line>\d+), in .*(?:\n(?!\s*File ")(?P<code>.*))?'
)


@dataclass(frozen=True)
class Frame:
    """One line of the user's source code."""

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_frame(stack_trace: str) -> Frame | None:
    """Return the innermost frame of a formatted traceback that does not belong to torch."""
    for found in reversed(list(_FRAME.finditer(stack_trace))):
        if not _is_framework(found["file"]):
            return Frame(found["file"], int(found["line"]), (found["code"] or "").strip())
    return None


def _is_framework(file: str) -> bool:
    return file.startswith("<eval_with_key") or bool(
        re.search(r"(-packages/torch|/torch/(nn|fx|export|_\w+))/", PurePath(file).as_posix())
    )


@dataclass(frozen=True, eq=False)
class Origin:
    """The PyTorch operator that a node implements, and the place that called it."""

    op: str = ""
    module: str = ""
    stack_trace: str = ""
    is_part: bool = False
    """Whether a decomposition made the node, as one part of that PyTorch operator."""
    identity: object = field(default_factory=object)
    """An object that is shared by all the nodes that one call in the model became."""

    def as_part(self) -> Origin:
        """Return this origin for a node that is only one part of the PyTorch operator."""
        return self if self.is_part else replace(self, is_part=True)

    @property
    def frame(self) -> Frame | None:
        """The line of the user's code that made the call, if there is one."""
        return user_frame(self.stack_trace)

    @property
    def source(self) -> str:
        """The call's `file:line`, or its module path if the model has no code of the user's."""
        return str(self.frame or (f"module {self.module}" if self.module else "the model"))

    def __str__(self) -> str:
        frame = self.frame
        return f"{self.source}: {frame.code}" if frame and frame.code else self.source


UNKNOWN = Origin()
