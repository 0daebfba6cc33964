"""The targets `hifi4` and `hifi5`. They get the same C, and differ in their peak rates."""

import click

from lowerdeck.backend import Backend, Compilation, Option, Runner, Serializer, Target, lowerings_in
from lowerdeck.c_folder import name_option
from lowerdeck.c_folder.kernels import SUPPLEMENT_DECOMPOSITIONS, SUPPLEMENTS
from lowerdeck.passes import (
    ELEMENTARY_DECOMPOSITIONS,
    Pass,
    Pipeline,
    apply_rewrites,
    conv_transpose_by_phases,
    grouped_conv_transpose_by_phases,
    long_pool_by_sums,
    rewrites_in,
    staged_pool_by_sums,
)
from lowerdeck_hifi import folder, rules
from lowerdeck_hifi.audio import lowerings as transforms
from lowerdeck_hifi.audio.decompositions import fourier_by_fft
from lowerdeck_hifi.audio.fusion import fuse_transforms
from lowerdeck_hifi.decompositions import convolution, plain
from lowerdeck_hifi.estimate import PEAK_RATES
from lowerdeck_hifi.integers import lower_quantized
from lowerdeck_hifi.lowerings import elementwise, layers, movement, reductions, scaled, windows
from lowerdeck_hifi.schemes import SCHEMES
from lowerdeck_hifi.streaming import delay_lines
from lowerdeck_hifi.streaming.passes import insert_passes
from lowerdeck_hifi.streaming.taps import dilated_by_gathering

OPTIONS = [
    # The names of our own kernels begin with `ld_`, and those of nnlib with `xa_`.
    name_option(reserved=r"(ld|xa)(_.*)?"),
    Option(
        "rounding",
        click.Choice(["double", "single"]),
        "How your nnlib rounds: `single` if it was built with `SINGLE_ROUNDING=1`. The stand-ins "
        "and the self-test's expected output follow it.",
        default="double",
    ),
]

SERIALIZER = Serializer("hifi", ".hifi", folder.passes, folder.FORMAT.describe, writes_folders=True)
RUNNER = Runner("hifi-host", folder.FORMAT.open, folder.FORMAT.accepts)

LOWERINGS = [
    *lowerings_in(layers, windows, elementwise, scaled, reductions, movement),
    *lowerings_in(transforms, delay_lines),
    *SUPPLEMENTS,
]


TARGETS = [
    Target(
        name=name,
        family="hifi",
        summary="Cadence HiFi 4 and HiFi 5 DSPs: a folder of C that calls nnlib.",
        serializer=SERIALIZER.name,
        runner=RUNNER.name,
        rules=rules.GENERAL,
        decompositions=[
            fourier_by_fft,
            dilated_by_gathering,
            conv_transpose_by_phases,
            grouped_conv_transpose_by_phases,
            *rewrites_in(convolution, plain),
            *SUPPLEMENT_DECOMPOSITIONS,
            *ELEMENTARY_DECOMPOSITIONS,
        ],
        schemes=SCHEMES,
        options=OPTIONS,
    )
    for name in PEAK_RATES
]


def _split_pools(compilation: Compilation) -> None:
    """Rewrite large float average pools as sums, which our own C adds pairwise, and a division."""
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [staged_pool_by_sums, long_pool_by_sums])


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    insert_passes(pipeline)
    pipeline.insert_before("decompose", Pass("fuse-transforms", fuse_transforms))
    pipeline.insert_after("quantize", Pass("integers", lower_quantized))
    # The lowerings split long sums themselves, without the copies that the shared pass makes.
    # Only pools still need a pass.
    pipeline.remove("split-sums")
    pipeline.insert_before("legalize", Pass("split-pools", _split_pools))


BACKEND = Backend(TARGETS, [SERIALIZER], [RUNNER], LOWERINGS, _edit_pipeline)
