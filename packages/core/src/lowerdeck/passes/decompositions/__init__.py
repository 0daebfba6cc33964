"""Ways to write an operator in terms of others. The legalizer uses one when a target needs it.

The first paragraph of each docstring is that operator's line in a target's operator page.
"""

from lowerdeck.passes.decompositions import (
    arithmetic,
    attention,
    convolution,
    lookups,
    movement,
    products,
    ranking,
    recurrent,
    sampling,
)
from lowerdeck.passes.rewriting import rewrites_in

DECOMPOSITIONS = rewrites_in(
    arithmetic, attention, convolution, movement, recurrent, lookups, products, ranking, sampling
)
