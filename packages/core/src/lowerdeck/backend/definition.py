"""A whole backend as one object, from which Lowerdeck implements the backend's hooks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowerdeck.backend.support import Lowering
from lowerdeck.backend.target import Compilation, Runner, Serializer, Target
from lowerdeck.passes import Pipeline


@dataclass(frozen=True)
class Backend:
    """Everything that a backend registers. Its plugin module names it in `LOWERDECK_BACKEND`.

    The lowerings and passes apply to every target that names one of these serializers, so another
    plugin can register a variant of a target and get them too.
    """

    targets: Sequence[Target]
    serializers: Sequence[Serializer]
    runners: Sequence[Runner]
    lowerings: Sequence[Lowering] | Callable[[Target], Sequence[Lowering]]
    """The lowerings of all the targets, or a function that returns those of one target."""
    edit_pipeline: Callable[[Pipeline[Compilation]], None] | None = None
    """A function that inserts or removes passes. It runs before any other plugin's edits."""
