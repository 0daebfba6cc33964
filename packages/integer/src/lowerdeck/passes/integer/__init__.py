"""Rewrites quantized operators as plain integer arithmetic, rescales and lookup tables."""

from collections.abc import Sequence

from lowerdeck.ir import Graph
from lowerdeck.passes import Rewrite, apply_rewrites, merge_duplicates, rewrites_in
from lowerdeck.passes.integer import arithmetic, chains, layers, norms, selection
from lowerdeck.passes.integer.dynamic_range import needs_16_bits
from lowerdeck.passes.integer.fixed import (
    Fixed,
    as_quantized,
    as_signed,
    cancel_reinterprets,
    quant_of,
    quantized_rewrite,
    rescale,
    stored_integers,
)
from lowerdeck.passes.integer.indices import clamp_indices, drop_index_clamps
from lowerdeck.passes.integer.int64 import emulate_int64, is_quantized_sum
from lowerdeck.passes.integer.int64_operators import may_exceed_int32
from lowerdeck.passes.integer.layers import convolve
from lowerdeck.passes.integer.policy import (
    POLICY,
    fits_a_table,
)
from lowerdeck.passes.integer.selection import reverse_order, through_floats

__all__ = [
    "INTEGER_REWRITES",
    "POLICY",
    "Fixed",
    "as_quantized",
    "as_signed",
    "clamp_indices",
    "convolve",
    "drop_index_clamps",
    "emulate_int64",
    "fits_a_table",
    "is_quantized_sum",
    "lower_to_integers",
    "may_exceed_int32",
    "needs_16_bits",
    "quant_of",
    "quantized_rewrite",
    "rescale",
    "reverse_order",
    "stored_integers",
    "through_floats",
]

INTEGER_REWRITES = rewrites_in(selection, arithmetic, layers, norms)
"""The default rewrites of `lower_to_integers`, one for each kind of quantized operator."""


def lower_to_integers(graph: Graph, rewrites: Sequence[Rewrite] = INTEGER_REWRITES) -> None:
    """Rewrite a quantized graph in plain integer operators.

    Elementwise chains are folded into tables first, and then `rewrites` are applied, which a target
    may extend or reduce. Quantized types remain only on the graph's inputs and outputs and next to
    float layers, where a `reinterpret` converts them.
    """
    # Chains go first, since their inner nodes have no quantization to be rewritten with.
    apply_rewrites(graph, rewrites_in(chains))
    apply_rewrites(graph, [*rewrites, cancel_reinterprets])
    merge_duplicates(graph)
