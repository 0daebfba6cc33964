"""What differs between the NPU families. U55 and U65 run the same operators, and U85 more."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck.backend import Lowering, Scheme, lowerings_in
from lowerdeck.passes import Rewrite
from lowerdeck_ethosu import schemes
from lowerdeck_ethosu.lowerings import casts, logic, native
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.rewrites import copies, quantized, speed, tables, upsampling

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
    depth_to_space: Rewrite
    """The rewrite of a pixel shuffle, which must see it before legalization splits it."""
    speedups: Sequence[Rewrite]
    """The exact rewrites that only this family gains from, applied before those that all do."""


_U55 = Family(
    "ethos-u55-u65",
    "Ethos-U55 and Ethos-U65",
    [*native.U55, *lowerings_in(casts, logic)],
    schemes.U55,
    [
        upsampling.bilinear_by_phases,
        *_INTEGER_REWRITES,
        quantized.int16_matmul_by_bytes,
    ],
    # With fewer channels, most of a convolution idles, and U55's transposes are faster.
    upsampling.depth_to_space_by_rows(least_channels=8),
    [
        upsampling.nearest_by_resize(upsampling.u55_repeats),
        copies.concat_by(copies.by_convolution),
        speed.planes_as_one_matrix,
        speed.pair_pixels_of_stem,
        tables.widen_by_product,
    ],
)
_U85 = Family(
    "ethos-u85",
    "Ethos-U85",
    [*native.U85, *lowerings_in(casts)],
    schemes.U85,
    [upsampling.bilinear_by_resize, *_INTEGER_REWRITES],
    upsampling.depth_to_space_by_rows(least_channels=2),
    [
        upsampling.nearest_by_resize(upsampling.u85_repeats),
        copies.concat_by(copies.by_product),
        copies.planes_by_convolution,
        speed.read_last_column,
    ],
)


def family_of(npu: Npu) -> Family:
    return _U85 if npu.family == "u85" else _U55
