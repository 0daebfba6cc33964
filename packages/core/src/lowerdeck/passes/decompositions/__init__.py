"""Ways to write an operator in terms of others. The legalizer uses one when a target needs it.

The first paragraph of each docstring is that operator's line in a target's operator page.
"""

from lowerdeck.passes.decompositions import (
    arithmetic,
    attention,
    convolution,
    lookups,
    movement,
    powers,
    products,
    recurrent,
    resampling,
    sampling,
    topk_sort,
)
from lowerdeck.passes.rewriting import rewrites_in

# The exact forms of `powers` come ahead of the plain ones of `arithmetic`.
DECOMPOSITIONS = rewrites_in(
    powers, arithmetic, attention, convolution, movement, recurrent, lookups, products, topk_sort,
    resampling, sampling,
)  # fmt: skip
