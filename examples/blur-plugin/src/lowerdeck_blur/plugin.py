"""The plugin's hooks. Each imports what it needs when called, so that Lowerdeck starts quickly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowerdeck.hookspecs import hookimpl

if TYPE_CHECKING:
    from lowerdeck.backend import Compilation, Lowering, Target
    from lowerdeck.frontend import Converter
    from lowerdeck.passes import Pipeline

LOWERDECK_INTERFACE = 1


@hookimpl
def register_operators() -> dict[str, Converter]:
    from lowerdeck.frontend import Converter
    from lowerdeck_blur.compiling import convert

    return {"lowerdeck_blur::blur": Converter(convert)}


@hookimpl
def register_lowerings(target: Target) -> list[Lowering]:
    from lowerdeck_blur.compiling import blur_as_depthwise_conv

    return [blur_as_depthwise_conv] if target.name == "xnnpack" else []


@hookimpl
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    from lowerdeck.passes import Pass
    from lowerdeck_blur.compiling import fuse_subsampling

    if target.name == "xnnpack":
        pipeline.insert_after("simplify", Pass("fuse-subsampling", fuse_subsampling))
