"""The `tosa` target."""

import copy
from dataclasses import replace

import click

from lowerdeck.backend import Backend, Compilation, Option, Serializer, Target, lowerings_in
from lowerdeck.ir import Trait
from lowerdeck.passes import (
    ELEMENTARY_DECOMPOSITIONS,
    Pass,
    Pipeline,
    recurrence_by_unrolling,
    rewrites_in,
    scan_by_while_loop,
)
from lowerdeck.passes import integer as integer_rewrites
from lowerdeck_tosa import build, decompositions, reader, rules
from lowerdeck_tosa.checks import check
from lowerdeck_tosa.int64 import EMULATE_INT64
from lowerdeck_tosa.lowerings import (
    control_flow,
    elementwise,
    integer,
    layers,
    movement,
    reductions,
)
from lowerdeck_tosa.nested_checks import NESTED_CHECKS
from lowerdeck_tosa.repeated_indices import REPEATED_INDICES
from lowerdeck_tosa.runner import RUNNER
from lowerdeck_tosa.schemes import SCHEMES

SERIALIZER = Serializer("tosa", ".tosa", build.passes, reader.describe)

LOWERINGS = [*lowerings_in(elementwise, integer, layers, movement, reductions), *integer.LAYERS]
"""The lowerings to TOSA operators, which a backend that consumes TOSA can register as well."""

DECOMPOSITIONS = [*rewrites_in(decompositions), *ELEMENTARY_DECOMPOSITIONS]
"""The decompositions into TOSA's operators, in the order in which they are tried."""

_CONTROL_FLOW = Option(
    "control_flow",
    click.BOOL,
    "Write branches and loops as COND_IF and WHILE_LOOP. For a consumer without that extension, "
    "turn this off: both branches then run, and loops of a static length are unrolled.",
    default=True,
)

TARGET = Target(
    name="tosa",
    summary="TOSA 1.0, the operator set that Arm's Vela and other NPU compilers read.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=rules.GENERAL,
    # Unrolled, a recurrent layer needs no extension, and an NPU's compiler schedules it best.
    decompositions=[*DECOMPOSITIONS, recurrence_by_unrolling, scan_by_while_loop],
    schemes=SCHEMES,
    options=[_CONTROL_FLOW],
)


def _lower_to_integers(compilation: Compilation) -> None:
    for graph in compilation.module.graphs if compilation.scheme else ():
        integer_rewrites.lower_to_integers(graph)


INTEGERS = Pass("integers", _lower_to_integers)
"""The pass that rewrites quantized operators as integer ones. Insert it after `quantize`."""


def _choose_extensions(compilation: Compilation) -> None:
    """Withdraw the lowerings of branches and loops, if the user wants a file without them."""
    if compilation.options.get(_CONTROL_FLOW.name, True):
        return
    table = compilation.lowerings = copy.copy(compilation.lowerings)
    table.by_op = {
        op: own for op, own in table.by_op.items() if Trait.CONTROL_FLOW not in op.traits
    }
    compilation.target = replace(compilation.target, decompositions=DECOMPOSITIONS)


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_before("decompose", Pass("extensions", _choose_extensions))
    pipeline.insert_after("quantize", EMULATE_INT64)
    pipeline.insert_after(EMULATE_INT64.name, INTEGERS)
    pipeline.insert_after(INTEGERS.name, REPEATED_INDICES)
    pipeline.insert_before("check-support", NESTED_CHECKS)


# These are not among the shared `LOWERINGS`, since they are no part of a region.
_WHOLE_FILE_LOWERINGS = [check, *lowerings_in(control_flow)]

BACKEND = Backend(
    [TARGET], [SERIALIZER], [RUNNER], [*LOWERINGS, *_WHOLE_FILE_LOWERINGS], _edit_pipeline
)
