"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowerdeck.hookspecs import hookimpl

if TYPE_CHECKING:
    from lowerdeck.backend import Compilation, Lowering, Runner, Serializer, Target
    from lowerdeck.passes import Pipeline

LOWERDECK_INTERFACE = 1


@hookimpl
def register_targets() -> list[Target]:
    from lowerdeck_ethosu.target import TARGETS

    return TARGETS


@hookimpl
def register_lowerings(target: Target) -> list[Lowering]:
    from lowerdeck_ethosu.npus import NPUS
    from lowerdeck_ethosu.target import family_of

    return family_of(NPUS[target.name]).lowerings if target.name in NPUS else []


@hookimpl
def register_serializers() -> list[Serializer]:
    from lowerdeck_ethosu.target import SERIALIZER

    return [SERIALIZER]


@hookimpl
def register_runners() -> list[Runner]:
    from lowerdeck_ethosu.runner import RUNNER

    return [RUNNER]


@hookimpl(tryfirst=True)
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    from lowerdeck_ethosu.npus import NPUS
    from lowerdeck_ethosu.target import add_passes

    if target.name in NPUS:
        add_passes(pipeline)
