"""The targets `litert` and `tflite-micro`."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from lowerdeck import tflite
from lowerdeck.backend import Backend, Compilation, Floats, Lowering, Serializer, Target, legalize
from lowerdeck.ir import Graph, ops
from lowerdeck.passes import Pass, Pipeline, apply_rewrites, share_sigmoids
from lowerdeck_tflite.exact_means import divide_by_counts
from lowerdeck_tflite.loops import project_rows_in_loop
from lowerdeck_tflite.options import (
    LITERT_OPTIONS,
    MICRO_OPTIONS,
    apply_options,
    fold_lookups,
    split_large_depthwise,
)
from lowerdeck_tflite.positions import position_without_float_kernel
from lowerdeck_tflite.schemes import LITERT_SCHEMES, MICRO_SCHEMES, steps_have_one_scale
from lowerdeck_tflite.special_values import keep_special_values


def _serialize(runtime: tflite.Runtime, compilation: Compilation) -> None:
    def emit_graph(out: tflite.Emitter, graph: Graph) -> None:
        for node in graph:
            tflite.emit_node(out, node, compilation.lowerings)

    model = tflite.emit_module(compilation.module, runtime, emit_graph)
    compilation.artifact = tflite.to_artifact(model)


def _tune_recurrent_steps(compilation: Compilation) -> None:
    """Apply the rewrites that need recurrent layers to be decomposed."""
    fold_lookups(compilation)
    for graph in compilation.module.graphs:
        if _is_micro(compilation.target):
            apply_rewrites(graph, [project_rows_in_loop])
        if not compilation.scheme or compilation.scheme.policy.floats is Floats.NATIVE:
            share_sigmoids(graph)


def _divide_by_counts(compilation: Compilation) -> None:
    divide_by_counts(compilation, uses_reciprocals=not _is_micro(compilation.target))


def _keep_special_values(compilation: Compilation) -> None:
    keep_special_values(compilation, arithmetic_saturates=_is_micro(compilation.target))


def _avoid_float_positions(compilation: Compilation) -> None:
    graphs = compilation.module.graphs if _is_micro(compilation.target) else []
    if sum(apply_rewrites(graph, [position_without_float_kernel]) for graph in graphs):
        legalize(compilation)


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_after("split", Pass("speed-up", apply_options))
    pipeline.insert_after("tidy", Pass("tune-steps", _tune_recurrent_steps))
    pipeline.insert_after("quantize", Pass("split-depthwise", split_large_depthwise))
    pipeline.insert_before("legalize", Pass("exact-means", _divide_by_counts))
    pipeline.insert_after("split-sums", Pass("special-values", _keep_special_values))
    pipeline.insert_after("special-values", Pass("positions", _avoid_float_positions))


def _serializer(name: str, runtime: tflite.Runtime) -> Serializer:
    serialize = Pass[Compilation](
        "serialize",
        functools.partial(_serialize, runtime),
        lambda done: f"{done.artifact and done.artifact.size} bytes",
    )
    # Micro's interpreter runs only a file's first subgraph.
    return Serializer(
        name, ".tflite", lambda: [serialize], tflite.describe, takes_methods=not runtime.is_micro
    )


LITERT = Target(
    name="litert",
    summary="Phones and laptops, through the stock interpreter of LiteRT.",
    serializer="litert",
    runner="litert",
    rules=tflite.LITERT_KERNELS.rules,
    decompositions=tflite.LITERT_KERNELS.decompositions,
    schemes=LITERT_SCHEMES,
    options=LITERT_OPTIONS,
)
MICRO = Target(
    name="tflite-micro",
    summary="Microcontrollers, through TensorFlow Lite Micro.",
    serializer="tflite-micro",
    runner="tflite-micro",
    rules=tflite.MICRO_KERNELS.rules,
    decompositions=tflite.MICRO_KERNELS.decompositions,
    schemes=MICRO_SCHEMES,
    options=MICRO_OPTIONS,
)


def _is_micro(target: Target) -> bool:
    return target.serializer == MICRO.serializer


def _lowerings(target: Target) -> Sequence[Lowering]:
    if not _is_micro(target):
        return tflite.LITERT_KERNELS.lowerings
    return [
        replace(each, rules=[*each.rules, steps_have_one_scale]) if ops.linear in each.ops else each
        for each in tflite.MICRO_KERNELS.lowerings
    ]


BACKEND = Backend(
    [LITERT, MICRO],
    [_serializer(LITERT.serializer, tflite.LITERT), _serializer(MICRO.serializer, tflite.MICRO)],
    [
        tflite.tflite_runner(LITERT.runner, tflite.LITERT, tflite.LiteRtInterpreter),
        tflite.tflite_runner(MICRO.runner, tflite.MICRO, tflite.MicroInterpreter),
    ],
    _lowerings,
    _edit_pipeline,
)
