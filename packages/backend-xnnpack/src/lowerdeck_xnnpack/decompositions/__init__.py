"""Rewrites of what XNNPACK lacks into nodes that it has."""

from lowerdeck.passes import rewrites_in
from lowerdeck_xnnpack.decompositions import extremes, functions, movement, reductions, sums

DECOMPOSITIONS = rewrites_in(reductions, sums, extremes, movement, functions)
