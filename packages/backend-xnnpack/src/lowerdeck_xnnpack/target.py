"""The `xnnpack` target."""

from lowerdeck.backend import Backend, Compilation, Target, lowerings_in
from lowerdeck.ir import ops
from lowerdeck.passes import Pipeline
from lowerdeck.pte import (
    KERNEL_ADVICE,
    RUNTIME_KERNELS,
    SEPARATE_WEIGHTS,
    Delegate,
    pte_serializer,
)
from lowerdeck_xnnpack import rules, schema
from lowerdeck_xnnpack.decompositions import DECOMPOSITIONS
from lowerdeck_xnnpack.exact_means import EXACT_MEANS
from lowerdeck_xnnpack.half_weights import HALF_WEIGHTS
from lowerdeck_xnnpack.lowerings import (
    elementwise,
    layers,
    movement,
    quantized,
    spatial,
    sqrt_and_log,
)
from lowerdeck_xnnpack.max_pool_nan import MAX_POOL_NAN
from lowerdeck_xnnpack.payload import encode
from lowerdeck_xnnpack.runner import RUNNER
from lowerdeck_xnnpack.schemes import SCHEMES
from lowerdeck_xnnpack.speed import gate_views, kv_cache, kv_cache_bias, options
from lowerdeck_xnnpack.tuning import passes as tuning

SERIALIZER = pte_serializer(
    "xnnpack-pte",
    Delegate(schema.DELEGATE_ID, encode, schema.MAX_EXTERNAL_VALUES, oldest_release="1.2.0"),
)

LOWERINGS = [
    *lowerings_in(elementwise, sqrt_and_log, layers, movement, spatial, quantized),
    *lowerings_in(kv_cache, kv_cache_bias, gate_views),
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
    options=[SEPARATE_WEIGHTS, *options.OPTIONS, *tuning.OPTIONS],
    advice={
        **KERNEL_ADVICE,
        ops.where: "If both sides are finite, multiply by a float mask instead.",
    },
)


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    options.add_passes(pipeline)
    pipeline.insert_after("decompose", MAX_POOL_NAN)
    pipeline.insert_before("legalize", EXACT_MEANS)
    pipeline.insert_before("check-support", HALF_WEIGHTS)
    tuning.add_passes(pipeline)


BACKEND = Backend([TARGET], [SERIALIZER], [RUNNER], LOWERINGS, _edit_pipeline)
