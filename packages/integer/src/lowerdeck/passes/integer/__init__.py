"""Writes quantized operators as plain integer ones, around rescales and tables."""

from collections.abc import Sequence

from lowerdeck.ir import Graph
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.integer import arithmetic, chains, layers, norms, selection
from lowerdeck.passes.integer.dynamic_range import needs_16_bits
from lowerdeck.passes.integer.fixed import (
    Fixed,
    as_signed,
    cancel_reinterprets,
    quant_of,
    quantized_rewrite,
    rescale,
    stored,
    typed,
)
from lowerdeck.passes.integer.indices import clamp_indices, drop_index_clamps
from lowerdeck.passes.integer.int64 import emulate_int64, is_quantized_sum
from lowerdeck.passes.integer.int64_operators import may_exceed_int32
from lowerdeck.passes.integer.layers import convolve
from lowerdeck.passes.integer.policy import (
    POLICY,
)
from lowerdeck.passes.integer.selection import reverse_order
from lowerdeck.passes.rewriting import Rewrite, apply_rewrites, rewrites_in

__all__ = [
    "INTEGER_REWRITES",
    "POLICY",
    "Fixed",
    "as_signed",
    "clamp_indices",
    "convolve",
    "drop_index_clamps",
    "emulate_int64",
    "is_quantized_sum",
    "lower_to_integers",
    "may_exceed_int32",
    "needs_16_bits",
    "quant_of",
    "quantized_rewrite",
    "rescale",
    "reverse_order",
    "stored",
    "typed",
]

INTEGER_REWRITES = rewrites_in(selection, arithmetic, layers, norms)


def lower_to_integers(graph: Graph, rewrites: Sequence[Rewrite] = INTEGER_REWRITES) -> None:
    """Fold chains into tables, and then apply `rewrites`, which a target may thin out.

    Quantized types remain only on the graph's ends and beside float layers, behind `reinterpret`.
    """
    # Chains go first, since their inner nodes have no range to be rewritten with.
    apply_rewrites(graph, rewrites_in(chains))
    apply_rewrites(graph, [*rewrites, cancel_reinterprets])
    merge_duplicates(graph)
