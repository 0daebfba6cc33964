"""The Ethos-U targets, one for each NPU."""

from collections.abc import Sequence

from lowerdeck import tflite
from lowerdeck.backend import Backend, Lowering, OutputFormat, Serializer, Target
from lowerdeck.c_folder.kernels import ALL_DECOMPOSITIONS
from lowerdeck.ir import ops
from lowerdeck.passes import (
    conv_transpose_by_phases,
    recurrence_by_unrolling,
    reduce_single_elements,
    rewrites_in,
)
from lowerdeck.pte import KERNEL_ADVICE, describe
from lowerdeck_ethosu import rules
from lowerdeck_ethosu.build import Build
from lowerdeck_ethosu.families import family_of
from lowerdeck_ethosu.formats import (
    c_folder,
    c_runner,
    pte_kernels,
    pte_runner,
    tflite_kernels,
    tflite_runner,
)
from lowerdeck_ethosu.formats.pte import PteContainer
from lowerdeck_ethosu.formats.tflite import TfliteContainer
from lowerdeck_ethosu.npus import NPUS, Npu
from lowerdeck_ethosu.options import OPTIONS
from lowerdeck_ethosu.passes import add_passes
from lowerdeck_ethosu.rewrites import extremes, indexing, layers, shapes, windows
from lowerdeck_tosa import api as tosa

_PTE = Serializer("ethos-u-pte", ".pte", lambda: Build(PteContainer()).passes(), describe)
_FOLDER = Serializer(
    "ethos-u-c",
    ".ethosu",
    lambda: Build(c_folder.FolderContainer()).passes(),
    c_runner.FORMAT.describe,
    writes_folders=True,
)
_TFLITE = Serializer(
    "ethos-u-tflite", ".tflite", lambda: Build(TfliteContainer()).passes(), tflite.describe
)

_FORMATS = {
    "tflite": OutputFormat(
        _TFLITE.name,
        tflite_runner.RUNNER.name,
        tflite_kernels.CPU,
        tflite.MICRO_KERNELS.decompositions,
    ),
    "c": OutputFormat(_FOLDER.name, c_runner.RUNNER.name, c_folder.CPU, ALL_DECOMPOSITIONS),
}

_DECOMPOSITIONS = [
    # As a loop, each step of a recurrent layer would cost a call of the driver.
    recurrence_by_unrolling,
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
        summary=f"Arm's {family.members} NPUs, through Vela, as .pte, .tflite or C.",
        serializer=_PTE.name,
        runner=pte_runner.RUNNER.name,
        rules=rules.GENERAL,
        decompositions=_DECOMPOSITIONS,
        fallback=pte_kernels.CPU,
        advice=_ADVICE,
        schemes=family.schemes,
        options=OPTIONS,
        family=family.name,
        formats=_FORMATS,
    )


TARGETS = list(map(_target, NPUS.values()))


def _lowerings(target: Target) -> Sequence[Lowering]:
    return family_of(NPUS[target.name]).lowerings if target.name in NPUS else []


BACKEND = Backend(
    TARGETS,
    [_PTE, _TFLITE, _FOLDER],
    [pte_runner.RUNNER, tflite_runner.RUNNER, c_runner.RUNNER],
    _lowerings,
    add_passes,
)
