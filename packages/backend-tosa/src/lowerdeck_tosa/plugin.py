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
    from lowerdeck_tosa.target import TARGET

    return [TARGET]


@hookimpl
def register_lowerings(target: Target) -> list[Lowering]:
    from lowerdeck_tosa.checks import check
    from lowerdeck_tosa.target import LOWERINGS, TARGET

    # `check` is not among the shared lowerings, since only our serializer gives out its result.
    return [*LOWERINGS, check] if target.serializer == TARGET.serializer else []


@hookimpl
def register_serializers() -> list[Serializer]:
    from lowerdeck_tosa.target import SERIALIZER

    return [SERIALIZER]


@hookimpl
def register_runners() -> list[Runner]:
    from lowerdeck_tosa.runner import RUNNER

    return [RUNNER]


@hookimpl(tryfirst=True)
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    from lowerdeck_tosa.int64 import WIDE_INTEGERS
    from lowerdeck_tosa.repeated_indices import REPEATED_INDICES
    from lowerdeck_tosa.target import INTEGERS, TARGET

    if target.serializer == TARGET.serializer:
        pipeline.insert_after("quantize", WIDE_INTEGERS)
        pipeline.insert_after(WIDE_INTEGERS.name, INTEGERS)
        pipeline.insert_after(INTEGERS.name, REPEATED_INDICES)
