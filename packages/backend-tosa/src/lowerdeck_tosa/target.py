"""The `tosa` target."""

import torch

from lowerdeck.backend import Backend, Compilation, Scheme, Serializer, Target, lowerings_in
from lowerdeck.ir import Node, ops
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS, Pass, Pipeline, rewrites_in
from lowerdeck.passes import integer as integer_rewrites
from lowerdeck_tosa import build, decompositions, reader, rules
from lowerdeck_tosa.checks import check
from lowerdeck_tosa.int64 import WIDE_INTEGERS
from lowerdeck_tosa.lowerings import elementwise, integer, layers, movement, reductions
from lowerdeck_tosa.repeated_indices import REPEATED_INDICES
from lowerdeck_tosa.runner import RUNNER

SERIALIZER = Serializer("tosa", ".tosa", build.passes, reader.describe)

LOWERINGS = [*lowerings_in(elementwise, integer, layers, movement, reductions), *integer.LAYERS]


def _is_quantized_whole(node: Node) -> bool:
    """Whether a node that TOSA refuses in float has an integer form as it is."""
    # A float resize is refused for an infinite input, which a quantized one cannot have.
    is_native_resize = node.op is ops.resize_bilinear and not layers.resize_fits.check(node)
    return is_native_resize or integer_rewrites.has_integer_form(node)


SCHEMES = [
    Scheme(
        name,
        activations,
        is_integer_only=True,
        has_integer_ends=True,
        has_tables=True,
        keeps_float_constants=True,
        decompositions=integer_rewrites.PREPARATIONS,
        keeps_whole=_is_quantized_whole,
        is_wide=integer_rewrites.needs_16_bits,
    )
    for name, activations in (("int8", torch.int8), ("int16x8", torch.int16))
]

TARGET = Target(
    name="tosa",
    summary="TOSA 1.0, the operator set that Arm's Vela and other NPU compilers read.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=rules.GENERAL,
    decompositions=[*rewrites_in(decompositions), *ELEMENTARY_DECOMPOSITIONS],
    schemes=SCHEMES,
)


def _lower_to_integers(compilation: Compilation) -> None:
    for graph in compilation.module.graphs if compilation.scheme else ():
        integer_rewrites.lower_to_integers(graph)


INTEGERS = Pass("integers", _lower_to_integers)
"""Follows the pass `quantize`."""


def _edit_pipeline(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_after("quantize", WIDE_INTEGERS)
    pipeline.insert_after(WIDE_INTEGERS.name, INTEGERS)
    pipeline.insert_after(INTEGERS.name, REPEATED_INDICES)


# `check` is not among the shared `LOWERINGS`, since only this serializer outputs its result.
BACKEND = Backend([TARGET], [SERIALIZER], [RUNNER], [*LOWERINGS, check], _edit_pipeline)
