"""Decompositions, which rewrite an operator in terms of others when a target refuses it.

The first paragraph of each docstring is that operator's line in a target's operator page.
"""

from lowerdeck.passes.decompositions import (
    arithmetic,
    attention,
    control_flow,
    convolution,
    fourier,
    lookups,
    movement,
    powers,
    products,
    recurrent,
    resampling,
    rounding,
    sampling,
    topk_sort,
)
from lowerdeck.passes.rewriting import rewrites_in

# The exact variants in `powers` are tried before the plain ones in `arithmetic`.
DECOMPOSITIONS = [
    *rewrites_in(
        powers, arithmetic, attention, convolution, movement, recurrent, lookups, products,
        topk_sort, resampling, sampling, rounding, fourier,
    ),
    control_flow.cond_by_predication,
    control_flow.scan_by_unrolling,
    control_flow.while_loop_by_unrolling,
]  # fmt: skip
"""The decompositions that the legalizer tries for every target, after the target's own."""
