"""The targets `hifi4` and `hifi5`. They get the same C, and differ in their peak rates."""

import click

from lowerdeck.backend import Backend, Compilation, Option, Runner, Serializer, Target, lowerings_in
from lowerdeck.c_folder import name_option
from lowerdeck.passes import (
    ELEMENTARY_DECOMPOSITIONS,
    Pass,
    Pipeline,
    conv_transpose_by_phases,
    rewrites_in,
)
from lowerdeck_hifi import folder, rules
from lowerdeck_hifi.decompositions import aten_calls, convolution, plain
from lowerdeck_hifi.estimate import PEAK_RATES
from lowerdeck_hifi.integers import lower_quantized
from lowerdeck_hifi.lowerings import elementwise, layers, movement, reductions, scaled, windows
from lowerdeck_hifi.pools import split_pools
from lowerdeck_hifi.schemes import SCHEMES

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

LOWERINGS = lowerings_in(layers, windows, elementwise, scaled, reductions, movement)

INTEGERS = Pass("integers", lower_quantized)
POOLS = Pass("split-pools", split_pools)

TARGETS = [
    Target(
        name=name,
        family="hifi",
        summary="Cadence HiFi 4 and HiFi 5 DSPs: a folder of C that calls nnlib.",
        serializer=SERIALIZER.name,
        runner=RUNNER.name,
        rules=rules.GENERAL,
        decompositions=[
            conv_transpose_by_phases,
            *rewrites_in(convolution, plain, aten_calls),
            *ELEMENTARY_DECOMPOSITIONS,
        ],
        schemes=SCHEMES,
        options=OPTIONS,
    )
    for name in PEAK_RATES
]


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_after("quantize", INTEGERS)
    # The lowerings split long sums themselves, without the copies that the shared pass makes.
    # Only pools still need a pass.
    pipeline.remove("split-sums")
    pipeline.insert_before("legalize", POOLS)


BACKEND = Backend(TARGETS, [SERIALIZER], [RUNNER], LOWERINGS, _edit_pipeline)
