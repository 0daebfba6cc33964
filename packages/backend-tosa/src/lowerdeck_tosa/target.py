"""The `tosa` target."""

from lowerdeck.backend import Backend, Compilation, Serializer, Target, lowerings_in
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS, Pass, Pipeline, rewrites_in
from lowerdeck.passes import integer as integer_rewrites
from lowerdeck_tosa import build, decompositions, reader, rules
from lowerdeck_tosa.checks import check
from lowerdeck_tosa.int64 import EMULATE_INT64
from lowerdeck_tosa.lowerings import elementwise, integer, layers, movement, reductions
from lowerdeck_tosa.repeated_indices import REPEATED_INDICES
from lowerdeck_tosa.runner import RUNNER
from lowerdeck_tosa.schemes import SCHEMES

SERIALIZER = Serializer("tosa", ".tosa", build.passes, reader.describe)

LOWERINGS = [*lowerings_in(elementwise, integer, layers, movement, reductions), *integer.LAYERS]
"""The lowerings to TOSA operators, which a backend that consumes TOSA can register as well."""


TARGET = Target(
    name="tosa",
    summary="TOSA 1.0, the operator set that Arm's Vela and other NPU compilers read.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=rules.GENERAL,
    decompositions=[*rewrites_in(decompositions), *ELEMENTARY_DECOMPOSITIONS],
    schemes=SCHEMES,
)


def _lower_to_integers(compilation: Compilation) -> None:
    for graph in compilation.module.graphs if compilation.scheme else ():
        integer_rewrites.lower_to_integers(graph)


INTEGERS = Pass("integers", _lower_to_integers)
"""The pass that rewrites quantized operators as integer ones. Insert it after `quantize`."""


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_after("quantize", EMULATE_INT64)
    pipeline.insert_after(EMULATE_INT64.name, INTEGERS)
    pipeline.insert_after(INTEGERS.name, REPEATED_INDICES)


# `check` is not among the shared `LOWERINGS`, since only this serializer outputs its result.
BACKEND = Backend([TARGET], [SERIALIZER], [RUNNER], [*LOWERINGS, check], _edit_pipeline)
