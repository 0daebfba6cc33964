"""Rewrites of the operators that XNNPACK lacks in terms of the nodes that it has."""

from lowerdeck.passes import rewrites_in
from lowerdeck_xnnpack.decompositions import extremes, functions, movement, reductions, sums

DECOMPOSITIONS = rewrites_in(reductions, sums, extremes, movement, functions)
