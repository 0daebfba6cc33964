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
    from lowerdeck_xnnpack.target import TARGET

    return [TARGET]


@hookimpl
def register_lowerings(target: Target) -> list[Lowering]:
    from lowerdeck_xnnpack.target import LOWERINGS, TARGET

    return LOWERINGS if target.serializer == TARGET.serializer else []


@hookimpl
def register_serializers() -> list[Serializer]:
    from lowerdeck_xnnpack.target import SERIALIZER

    return [SERIALIZER]


@hookimpl
def register_runners() -> list[Runner]:
    from lowerdeck_xnnpack.runner import RUNNER

    return [RUNNER]


@hookimpl(tryfirst=True)
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    from lowerdeck_xnnpack.exact_means import EXACT_MEANS
    from lowerdeck_xnnpack.max_pool_nan import MAX_POOL_NAN
    from lowerdeck_xnnpack.speed import options
    from lowerdeck_xnnpack.target import TARGET

    if target.serializer == TARGET.serializer:
        options.add_passes(pipeline)
        pipeline.insert_after("decompose", MAX_POOL_NAN)
        pipeline.insert_before("legalize", EXACT_MEANS)
