"""The portable kernels' lowerings and rewrites, as lists for a target to take."""

from lowerdeck.backend import LoweringTable, lowerings_in, shapes_are_static, sizes_fit_int32
from lowerdeck.c_folder.kernels import (
    arithmetic,
    aten_calls,
    control_flow,
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    rewrites,
    rules,
)
from lowerdeck.c_folder.types import types_exist_in_c
from lowerdeck.passes import rewrites_in

SUPPLEMENTS = lowerings_in(elementwise, indexing, reductions, control_flow)
"""The lowerings of what a vendor's kernel library usually lacks, to list after the library's own.
"""

SUPPLEMENT_DECOMPOSITIONS = rewrites_in(rewrites, aten_calls)
"""The decompositions into operators that `SUPPLEMENTS` lower."""

ALL_KERNELS = LoweringTable(
    [types_exist_in_c, shapes_are_static, sizes_fit_int32, rules.not_quantized],
    [*SUPPLEMENTS, *lowerings_in(arithmetic, movement, layers)],
)
"""All the portable kernels, which run floats and plain integers with no library."""

ALL_DECOMPOSITIONS = [*SUPPLEMENT_DECOMPOSITIONS, *rewrites_in(arithmetic)]
"""The decompositions into operators that `ALL_KERNELS` lower."""
