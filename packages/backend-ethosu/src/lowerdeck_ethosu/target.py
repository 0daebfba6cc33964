"""The Ethos-U targets, one for each NPU."""

from collections.abc import Sequence

from lowerdeck.backend import Backend, Lowering, Serializer, Target
from lowerdeck.ir import ops
from lowerdeck.passes import conv_transpose_by_phases, reduce_single_elements, rewrites_in
from lowerdeck.pte import KERNEL_ADVICE, describe
from lowerdeck_ethosu import rules
from lowerdeck_ethosu.build import Build
from lowerdeck_ethosu.cpu_kernels import CPU
from lowerdeck_ethosu.families import family_of
from lowerdeck_ethosu.npus import NPUS, Npu
from lowerdeck_ethosu.options import OPTIONS
from lowerdeck_ethosu.passes import add_passes
from lowerdeck_ethosu.rewrites import extremes, indexing, layers, shapes, windows
from lowerdeck_ethosu.runner import RUNNER
from lowerdeck_tosa import api as tosa

SERIALIZER = Serializer("ethos-u-pte", ".pte", lambda: Build().passes(), describe)

_DECOMPOSITIONS = [
    conv_transpose_by_phases,
    reduce_single_elements,
    *rewrites_in(layers, windows, shapes, extremes, indexing),
    # `pow_by_magnitude` tests for whole and odd exponents, which fails on quantized numbers.
    *(each for each in tosa.DECOMPOSITIONS if each.name != "pow_by_magnitude"),
]

_ADVICE = {
    **KERNEL_ADVICE,
    **dict.fromkeys(
        (ops.mul, ops.sum, ops.floor_div),
        "If these integers are small, say so with `.clamp(low, high)` where they enter the model.",
    ),
}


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


def _lowerings(target: Target) -> Sequence[Lowering]:
    return family_of(NPUS[target.name]).lowerings if target.name in NPUS else []


BACKEND = Backend(TARGETS, [SERIALIZER], [RUNNER], _lowerings, add_passes)
