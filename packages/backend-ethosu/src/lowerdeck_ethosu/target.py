"""The Ethos-U targets. The U55 and the U65 take the same operators, and the U85 more."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import (
    Backend,
    Compilation,
    Lowering,
    Scheme,
    Serializer,
    Target,
    lowerings_in,
)
from lowerdeck.ir import ops
from lowerdeck.passes import (
    Pass,
    Pipeline,
    Rewrite,
    apply_rewrites,
    conv_transpose_by_phases,
    rewrites_in,
)
from lowerdeck.passes.integer import INTEGER_REWRITES, lower_to_integers
from lowerdeck.pte import describe
from lowerdeck_ethosu import int64, rules, schemes
from lowerdeck_ethosu.build import Build
from lowerdeck_ethosu.cpu_kernels import CPU
from lowerdeck_ethosu.lowerings import casts, logic, native
from lowerdeck_ethosu.npus import NPUS, Npu
from lowerdeck_ethosu.options import OPTIONS, system_of
from lowerdeck_ethosu.rewrites import (
    batches,
    extremes,
    indexing,
    layers,
    quantized,
    shapes,
    speed,
    sram,
    windows,
)
from lowerdeck_ethosu.runner import RUNNER
from lowerdeck_tosa import api as tosa

SERIALIZER = Serializer("ethos-u-pte", ".pte", lambda: Build().passes(), describe)

_DECOMPOSITIONS = [
    conv_transpose_by_phases,
    *rewrites_in(layers, windows, shapes, extremes, indexing),
    # Its tests for whole and odd exponents mean nothing on quantized numbers.
    *(each for each in tosa.DECOMPOSITIONS if each.name != "pow_by_magnitude"),
]

_INTEGER_FORMS = [
    quantized.sum_over_positions,
    quantized.avg_pool_by_sums,
    quantized.resize_by_matrices,
]

_ADVICE = {
    ops.take: "A lookup only copies the rows that it finds, so this is cheap.",
    ops.put: "State is written in place, so a cache write is cheap.",
    **dict.fromkeys(
        (ops.mul, ops.sum, ops.floor_div),
        "If these integers are small, say so with `.clamp(low, high)` where they enter the model.",
    ),
}


@dataclass(frozen=True)
class Family:
    name: str
    members: str
    lowerings: Sequence[Lowering]
    schemes: Sequence[Scheme]
    integer_forms: Sequence[Rewrite]
    """Tried before those that TOSA uses."""
    slower_by: Sequence[Rewrite] = ()
    """Rewrites for speed that only the other family gains from."""


_U55 = Family(
    "ethos-u55-u65",
    "Ethos-U55 and Ethos-U65",
    [*native.U55, *lowerings_in(casts, logic)],
    schemes.U55,
    [*_INTEGER_FORMS, quantized.wide_matmul_by_bytes],
)
_U85 = Family(
    "ethos-u85",
    "Ethos-U85",
    [*native.U85, *lowerings_in(casts)],
    schemes.U85,
    _INTEGER_FORMS,
    [speed.planes_as_one_matrix],
)


def family_of(npu: Npu) -> Family:
    return _U85 if npu.family == "u85" else _U55


def _target(npu: Npu) -> Target:
    family = family_of(npu)
    return Target(
        name=npu.name,
        summary=f"Arm's {family.members} NPUs, through Vela and the ExecuTorch runtime.",
        serializer=SERIALIZER.name,
        runner=RUNNER.name,
        rules=rules.GENERAL,
        decompositions=_DECOMPOSITIONS,
        fallback=CPU,
        advice=_ADVICE,
        schemes=family.schemes,
        options=OPTIONS,
        family=family.name,
    )


TARGETS = list(map(_target, NPUS.values()))


def add_passes(pipeline: Pipeline[Compilation]) -> None:
    # A mistake in the options should not wait for calibration.
    pipeline.insert_before("import", Pass("check-system", system_of))
    pipeline.insert_after("split", Pass("check-quantized", _refuse_floats))
    pipeline.insert_after("check-quantized", Pass("save-sram", _save_sram))
    pipeline.insert_before("decompose", int64.BOUND_INDICES)
    pipeline.insert_after("quantize", int64.WIDE_INTEGERS)
    pipeline.insert_after("wide-integers", Pass("integers", _lower_to_integers))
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
    own = family_of(NPUS[compilation.target.name]).integer_forms
    for graph in compilation.module.graphs if compilation.scheme else ():
        lower_to_integers(graph, [*own, *INTEGER_REWRITES, quantized.back_to_float])
        apply_rewrites(graph, rewrites_in(batches))


def _speed_up(compilation: Compilation) -> None:
    is_tight = compilation.optimize == "size" or compilation.options["sram_budget"] is not None
    left_out = [*family_of(NPUS[compilation.target.name]).slower_by]
    left_out += [] if is_tight else [speed.fold_stem]
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [each for each in rewrites_in(speed) if each not in left_out])


def _lowerings(target: Target) -> Sequence[Lowering]:
    return family_of(NPUS[target.name]).lowerings if target.name in NPUS else []


BACKEND = Backend(TARGETS, [SERIALIZER], [RUNNER], _lowerings, add_passes)
