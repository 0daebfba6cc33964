"""What differs between the NPU families. U55 and U65 run the same operators, and U85 more."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck.backend import Lowering, Scheme, lowerings_in
from lowerdeck.passes import Rewrite
from lowerdeck_ethosu import schemes
from lowerdeck_ethosu.lowerings import casts, logic, native
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.rewrites import quantized, speed, tables

_INTEGER_REWRITES = [
    quantized.sum_over_positions,
    quantized.avg_pool_by_sums,
    quantized.resize_by_matrices,
]


@dataclass(frozen=True)
class Family:
    """The NPUs that run the same operators."""

    name: str
    members: str
    """The NPUs' product names, for the target's summary."""
    lowerings: Sequence[Lowering]
    schemes: Sequence[Scheme]
    integer_rewrites: Sequence[Rewrite]
    """The family's own rewrites of quantized operators to integer ones, tried before TOSA's."""
    skipped_speedups: Sequence[Rewrite] = ()
    """The rewrites of the pass `speed-up` that this family does not gain from."""


_U55 = Family(
    "ethos-u55-u65",
    "Ethos-U55 and Ethos-U65",
    [*native.U55, *lowerings_in(casts, logic)],
    schemes.U55,
    [*_INTEGER_REWRITES, quantized.int16_matmul_by_bytes],
)
_U85 = Family(
    "ethos-u85",
    "Ethos-U85",
    [*native.U85, *lowerings_in(casts)],
    schemes.U85,
    _INTEGER_REWRITES,
    [speed.planes_as_one_matrix, tables.widen_by_product],
)


def family_of(npu: Npu) -> Family:
    return _U85 if npu.family == "u85" else _U55
