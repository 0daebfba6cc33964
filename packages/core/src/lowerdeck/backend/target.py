"""Targets, serializers and runners, and the state of one compilation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lowerdeck.backend.artifact import Artifact, Description, Session
from lowerdeck.backend.choices import Choices
from lowerdeck.backend.constant_methods import ConstantMethods
from lowerdeck.backend.estimate import LayerTime
from lowerdeck.backend.options import Option
from lowerdeck.backend.scheme import Scheme
from lowerdeck.backend.support import LoweringTable, SupportRule
from lowerdeck.ir import Module, Node, Op
from lowerdeck.passes import Pass, Pipeline, Rewrite


@dataclass(frozen=True)
class Fallback:
    """The kernels that run the operators that a target refuses."""

    kernels: LoweringTable
    cost: Callable[[Node], float]
    """Estimates a node's time on these kernels, in any fixed unit. It is 0 if no kernel is called.
    """


@dataclass(frozen=True)
class OutputFormat:
    """A further kind of file that a target can write, and the kernels that such a file can call.

    A format takes effect after quantization, so all formats of a target get the same scales.
    """

    serializer: str
    runner: str
    fallback: Fallback | None = None
    """The kernels that take the place of the target's own `fallback`."""
    decompositions: Sequence[Rewrite] = ()
    """The decompositions that those kernels need, which are tried after the target's own."""


@dataclass(frozen=True)
class Target:
    """Hardware or a runtime to compile for.

    Lowerings are registered separately from the target, so that other plugins can add to them.
    """

    name: str
    summary: str
    serializer: str
    """The name of the `Serializer` that writes the target's files."""
    runner: str
    """The name of the `Runner` that executes the target's files."""
    rules: Sequence[SupportRule] = ()
    """The general rules, which apply to every operator whose lowering is not exempt."""
    decompositions: Sequence[Rewrite] = ()
    """The target's own decompositions, which are tried before the shared ones."""
    fallback: Fallback | None = None
    advice: Mapping[Op, str] = field(default_factory=dict)
    """For an operator, what a user can do when it is left off the target."""
    schemes: Sequence[Scheme] = ()
    """The quantization schemes that the target supports."""
    options: Sequence[Option] = ()
    family: str = ""
    """A name for targets with the same rules, options and summary, which share an operator page."""
    formats: Mapping[str, OutputFormat] = field(default_factory=dict)
    """The target's further formats, by the value of its option `format` that chooses each."""

    def in_format(self, name: str | None) -> Target:
        """Return the target as it writes one of its `formats`. Any other name changes nothing."""
        if name is None or not (chosen := self.formats.get(name)):
            return self
        return replace(
            self,
            serializer=chosen.serializer,
            runner=chosen.runner,
            fallback=chosen.fallback,
            decompositions=[*self.decompositions, *chosen.decompositions],
        )


@dataclass
class Compilation:
    """The state of one call of `compile`, which each pass reads and changes."""

    target: Target
    lowerings: LoweringTable
    optimize: Literal["speed", "size"] = "speed"
    strict: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """A checked value for each of the target's options."""
    examples: Sequence[Any] | None = None
    """The model's example inputs, one for each input port of its main method, if it has any."""
    module: Module = field(default_factory=Module)
    kernels_of: dict[Node, list[str]] = field(default_factory=dict)
    """The runtime's kernels that each node off the target calls. The serializer fills this in."""
    artifact: Artifact | None = None
    scheme: Scheme | None = None
    """The model's quantization scheme. The user may have chosen others for single layers."""
    constant_methods: ConstantMethods = field(default_factory=dict)
    """The results of each further method, which takes no input and computes nothing."""
    examples_by_method: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The example inputs of each method that has some."""
    pipeline: Pipeline[Compilation] = field(default_factory=lambda: Pipeline(()))
    """All passes as the plugins left them, for a pass that tries the later ones on a copy."""
    choices: Choices = field(default_factory=Choices)
    """Chooses between the equal forms that rewrites offer, and records what it chose."""


@dataclass(frozen=True)
class Serializer:
    """A file format: the passes that write it, and the function that reads its description."""

    name: str
    suffix: str
    passes: Callable[[], Sequence[Pass[Compilation]]]
    """Returns new passes that turn a legal module into `Compilation.artifact`."""
    describe: Callable[[Path], Description | None]
    """Returns what a saved file holds, or None if the file has another format."""
    writes_folders: bool = False
    """Whether artifacts are folders. If so, `describe` is given only folders, and else only files.
    """
    takes_methods: bool = False
    """Whether the format holds any number of methods, of any names. If not, it holds `forward`."""
    takes_constant_methods: bool = False
    """Whether the passes write `Compilation.constant_methods`. If not, any are refused."""


@dataclass(frozen=True)
class Runner:
    """Something that executes saved files: a runtime, a reference model or a simulator."""

    name: str
    open: Callable[[Path], Session]
    """Loads a file, and returns a session of its main method."""
    accepts: Callable[[Description], bool]
    """Returns whether this runner can execute a file with that description."""
    is_stand_in: bool = False
    """Whether this runner imitates a runtime. `lowerdeck run` prefers a runner that does not."""
    open_methods: Callable[[Path], Mapping[str, Session]] | None = None
    """Loads a file with several methods, and returns a session for each. They share their state."""
    profile: Callable[[Path, Compilation, str, Sequence[Any]], Sequence[LayerTime]] | None = None
    """Times one method of a saved compilation, on flat inputs of the types that the file takes."""

    def sessions(self, path: Path) -> Mapping[str, Session]:
        """Load a file, and return a session for each of its methods."""
        return self.open_methods(path) if self.open_methods else {"forward": self.open(path)}
