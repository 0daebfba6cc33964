"""Rewrites of the operators that XNNPACK lacks in terms of the nodes that it has."""

from lowerdeck.passes import erf_by_tanh, reduce_single_elements, rewrites_in
from lowerdeck_xnnpack.decompositions import extremes, functions, movement, sums

DECOMPOSITIONS = [
    reduce_single_elements,
    *rewrites_in(sums, extremes, movement, functions),
    erf_by_tanh,
]
