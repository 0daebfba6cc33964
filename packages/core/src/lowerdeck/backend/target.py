"""A target, and the state of one compilation for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lowerdeck.backend.artifact import Artifact, Description, Session
from lowerdeck.backend.estimate import LayerTime
from lowerdeck.backend.options import Option
from lowerdeck.backend.scheme import Scheme
from lowerdeck.backend.support import LoweringTable, SupportRule
from lowerdeck.ir import Module, Node, Op
from lowerdeck.passes import Pass, Rewrite


@dataclass(frozen=True)
class Fallback:
    """Where operators run that a target refuses."""

    kernels: LoweringTable
    cost: Callable[[Node], float]
    """The time that a kernel takes, in any one unit; 0 for a node that needs none."""


@dataclass(frozen=True)
class Target:
    """Something to compile for. Its lowerings are registered apart, so others can add to them."""

    name: str
    summary: str
    serializer: str
    runner: str
    rules: Sequence[SupportRule] = ()
    """General rules, which bind every operator whose lowering is not exempt."""
    decompositions: Sequence[Rewrite] = ()
    """The target's own, which are tried before the shared ones."""
    fallback: Fallback | None = None
    advice: Mapping[Op, str] = field(default_factory=dict)
    """What a user can do about an operator that is left off the target."""
    schemes: Sequence[Scheme] = ()
    """The ways in which it takes quantized models."""
    options: Sequence[Option] = ()
    family: str = ""
    """Targets that differ in no rule, option or summary name one family, and share its page."""


@dataclass
class Compilation:
    """What the passes of one compile work on."""

    target: Target
    lowerings: LoweringTable
    optimize: Literal["speed", "size"] = "speed"
    strict: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """A checked value for each of the target's options."""
    examples: Sequence[Any] | None = None
    """The model's own example inputs, one for each input port of its main method, if any."""
    module: Module = field(default_factory=Module)
    kernels_of: dict[Node, list[str]] = field(default_factory=dict)
    """The runtime's kernels that each node left off the target calls; the serializer fills it."""
    artifact: Artifact | None = None
    scheme: Scheme | None = None
    """How the model is quantized, but for the layers that the user set apart."""


@dataclass(frozen=True)
class Serializer:
    """A file format."""

    name: str
    suffix: str
    passes: Callable[[], Sequence[Pass[Compilation]]]
    """Fresh passes that take a legal module to `Compilation.artifact`."""
    describe: Callable[[Path], Description | None]
    """What a saved file holds, or None if it is of another format."""
    writes_folders: bool = False
    """Its artifacts are folders. `describe` is given only folders if so, and else only files."""
    takes_methods: bool = False
    """It writes any number of methods, by any names. Otherwise it is given only `forward`."""


@dataclass(frozen=True)
class Runner:
    """A way to execute saved files."""

    name: str
    open: Callable[[Path], Session]
    accepts: Callable[[Description], bool]
    is_stand_in: bool = False
    """It imitates a runtime, so a file that a real one accepts too goes to that one."""
    open_methods: Callable[[Path], Mapping[str, Session]] | None = None
    """For a format with several methods: a session for each, over one state."""
    profile: Callable[[Path, Compilation, str, Sequence[Any]], Sequence[LayerTime]] | None = None
    """Times a method of the saved compilation on flat inputs, which are as the file takes them."""

    def sessions(self, path: Path) -> Mapping[str, Session]:
        return self.open_methods(path) if self.open_methods else {"forward": self.open(path)}
