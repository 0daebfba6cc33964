"""The targets `hifi4` and `hifi5`. They get the same C, and differ in their peak rates."""

import re
from typing import Any

import click

from lowerdeck.backend import Backend, Compilation, Option, Serializer, Target, lowerings_in
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS, Pass, Pipeline, rewrites_in
from lowerdeck_hifi import build, manifest, rules
from lowerdeck_hifi.decompositions import convolution, foreign, plain
from lowerdeck_hifi.estimate import PEAK_RATES
from lowerdeck_hifi.integers import lower_quantized
from lowerdeck_hifi.lowerings import elementwise, layers, movement, reductions, scaled, windows
from lowerdeck_hifi.pools import split_pools
from lowerdeck_hifi.runner import RUNNER
from lowerdeck_hifi.schemes import SCHEMES

# The model's header would hide these, and its functions could collide with the kernels'.
_TAKEN_NAMES = r"(ld|xa)(_.*)?|float|math|string|limits|std(def|int|io|lib|bool|arg)"


class _Name(click.ParamType[str]):
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", value):
            self.fail("it must be an ASCII letter and then letters, digits or underscores.")
        if re.fullmatch(_TAKEN_NAMES, value, re.IGNORECASE):
            self.fail("the C library or the kernels use that name.")
        return value


OPTIONS = [
    Option(
        "name",
        _Name(),
        "What the model's C files, functions and macros begin with. Models in one firmware need "
        "different names.",
        default="model",
    ),
    Option(
        "rounding",
        click.Choice(["double", "single"]),
        "How your nnlib rounds: `single` if it was built with `SINGLE_ROUNDING=1`. The stand-ins "
        "and the self-test's expected output follow it.",
        default="double",
    ),
]

SERIALIZER = Serializer("hifi", ".hifi", build.passes, manifest.describe, writes_folders=True)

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
        decompositions=[*rewrites_in(convolution, plain, foreign), *ELEMENTARY_DECOMPOSITIONS],
        schemes=SCHEMES,
        options=OPTIONS,
    )
    for name in PEAK_RATES
]


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_after("quantize", INTEGERS)
    # The lowerings split long sums, but for pools, without the copies of the shared pass.
    pipeline.remove("split-sums")
    pipeline.insert_before("legalize", POOLS)


BACKEND = Backend(TARGETS, [SERIALIZER], [RUNNER], LOWERINGS, _edit_pipeline)
