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
    from lowerdeck_hifi.target import TARGETS

    return TARGETS


@hookimpl
def register_lowerings(target: Target) -> list[Lowering]:
    from lowerdeck_hifi.target import LOWERINGS, SERIALIZER

    return LOWERINGS if target.serializer == SERIALIZER.name else []


@hookimpl
def register_serializers() -> list[Serializer]:
    from lowerdeck_hifi.target import SERIALIZER

    return [SERIALIZER]


@hookimpl
def register_runners() -> list[Runner]:
    from lowerdeck_hifi.runner import RUNNER

    return [RUNNER]


@hookimpl(tryfirst=True)
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    from lowerdeck_hifi.target import INTEGERS, POOLS, SERIALIZER

    if target.serializer == SERIALIZER.name:
        pipeline.insert_after("quantize", INTEGERS)
        # The lowerings split long sums, but for pools, without the copies of the shared pass.
        pipeline.remove("split-sums")
        pipeline.insert_before("legalize", POOLS)
