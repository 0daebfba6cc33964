"""The `xnnpack` target."""

from lowerdeck.backend import Target, lowerings_in
from lowerdeck.ir import ops
from lowerdeck.pte import (
    RUNTIME_KERNELS,
    SEPARATE_WEIGHTS,
    Delegate,
    pte_serializer,
    scan_by_repeated_calls,
)
from lowerdeck_xnnpack import rules, schema, speed
from lowerdeck_xnnpack.decompositions import DECOMPOSITIONS
from lowerdeck_xnnpack.encoder import encode
from lowerdeck_xnnpack.lowerings import elementwise, layers, movement, quantized, roots, spatial
from lowerdeck_xnnpack.runner import RUNNER
from lowerdeck_xnnpack.schemes import SCHEMES
from lowerdeck_xnnpack.speed import filled_cache

SERIALIZER = pte_serializer(
    "xnnpack-pte",
    Delegate(schema.DELEGATE_ID, encode, schema.MAX_EXTERNAL_VALUES, oldest_release="1.2.0"),
)

LOWERINGS = [
    *lowerings_in(elementwise, roots, layers, movement, spatial, quantized, filled_cache),
    scan_by_repeated_calls,
]

TARGET = Target(
    name="xnnpack",
    summary="Phone and laptop CPUs, through the XNNPACK delegate of the ExecuTorch runtime.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=rules.GENERAL,
    decompositions=DECOMPOSITIONS,
    fallback=RUNTIME_KERNELS,
    schemes=SCHEMES,
    options=[SEPARATE_WEIGHTS, *speed.OPTIONS],
    advice={
        ops.take: "A lookup only copies the rows that it finds, so this is cheap.",
        ops.put: "State is written in place, so a cache write is cheap.",
        ops.where: "If both sides are finite, multiply by a float mask instead.",
    },
)
