"""The `tosa` target."""

from lowerdeck.backend import Serializer, Target, lowerings_in
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS, rewrites_in
from lowerdeck_tosa import build, decompositions, reader, rules
from lowerdeck_tosa.lowerings import elementwise, layers, movement, reductions
from lowerdeck_tosa.runner import RUNNER

SERIALIZER = Serializer("tosa", ".tosa", build.passes, reader.describe)

LOWERINGS = lowerings_in(elementwise, layers, movement, reductions)

TARGET = Target(
    name="tosa",
    summary="TOSA 1.0, the operator set that Arm's Vela and other NPU compilers read.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=rules.GENERAL,
    decompositions=[*rewrites_in(decompositions), *ELEMENTARY_DECOMPOSITIONS],
)
