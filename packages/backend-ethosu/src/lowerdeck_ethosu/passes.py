"""The passes that the Ethos-U targets add to the shared pipeline, ahead of Vela."""

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import Compilation
from lowerdeck.ir import Trait, ops
from lowerdeck.passes import Pass, Pipeline, Rewrite, apply_rewrites, rewrites_in
from lowerdeck.passes.integer import INTEGER_REWRITES, lower_to_integers, through_floats
from lowerdeck_ethosu import int64
from lowerdeck_ethosu.families import family_of
from lowerdeck_ethosu.npus import NPUS
from lowerdeck_ethosu.options import system_of
from lowerdeck_ethosu.rewrites import batches, copies, speed, sram, tables

_LEFT_TO_THE_CPU = Rewrite(
    (Trait.ELEMENTWISE, Trait.REDUCTION, ops.conv, ops.conv_transpose, ops.linear, ops.matmul),
    through_floats,
)
_SPEEDUPS = [
    speed.extreme_over_many_channels,
    speed.rescale_by_product,
    speed.table_after_product,
    tables.widen_for_each_reader,
]


def add_passes(pipeline: Pipeline[Compilation]) -> None:
    # Report a mistake in the options at once, not after calibration.
    pipeline.insert_before("import", Pass("check-system", system_of))
    pipeline.insert_after("split", Pass("check-quantized", _refuse_floats))
    pipeline.insert_after("check-quantized", Pass("save-sram", _save_sram))
    pipeline.insert_before("decompose", int64.BOUND_INDICES)
    pipeline.insert_after("quantize", int64.EMULATE_INT64)
    pipeline.insert_after("emulate-int64", Pass("integers", _lower_to_integers))
    pipeline.insert_after("legalize", Pass("speed-up", _speed_up))


def _refuse_floats(compilation: Compilation) -> None:
    for graph in () if compilation.scheme else compilation.module.graphs:
        for node in graph:
            if any(x.dtype == torch.float32 for x in node.outputs):
                raise UnsupportedError(
                    f"{compilation.target.name} computes only with integers, and the model is in "
                    f"float.\n  {node.origin}\n"
                    '  Pass `quantize=ld.Quantize("int8", calibration=batches)`, or on the '
                    "command line `--quantize int8 --calibration FILE`."
                )


def _save_sram(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        sram.save_sram(graph)


def _lower_to_integers(compilation: Compilation) -> None:
    family = family_of(NPUS[compilation.target.name])
    for graph in compilation.module.graphs if compilation.scheme else ():
        lower_to_integers(graph, [*family.integer_rewrites, *INTEGER_REWRITES, _LEFT_TO_THE_CPU])
        apply_rewrites(graph, [*rewrites_in(batches), family.depth_to_space])


def _speed_up(compilation: Compilation) -> None:
    wants_little_sram = (
        compilation.optimize == "size" or compilation.options["sram_budget"] is not None
    )
    stem = speed.fold_stem if wants_little_sram else speed.fold_untransposed_stem
    own = family_of(NPUS[compilation.target.name]).speedups
    for_cache = [copies.stage_shallow_input] if system_of(compilation).has_cache else []
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [*for_cache, *own])
        apply_rewrites(graph, [stem, *_SPEEDUPS])
