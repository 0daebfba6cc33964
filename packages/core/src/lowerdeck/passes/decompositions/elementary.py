"""Decompositions for targets that have only elementary operators on static shapes."""

import functools
from dataclasses import replace

from lowerdeck.ir import Builder, Node
from lowerdeck.passes.decompositions import (
    division,
    functions,
    reductions,
    sorting,
    special_functions,
    windows,
)
from lowerdeck.passes.decompositions.aten_calls import is_static
from lowerdeck.passes.rewriting import Replacement, Rewrite, rewrites_in


def _on_static_shapes(rewrite: Rewrite) -> Rewrite:
    @functools.wraps(rewrite.function)
    def guarded(b: Builder, node: Node) -> Replacement:
        return rewrite.function(b, node) if is_static(node) else None

    return replace(rewrite, function=guarded)


ELEMENTARY_DECOMPOSITIONS = [
    _on_static_shapes(each)
    for each in rewrites_in(functions, division, reductions, windows, special_functions, sorting)
]
"""Decompositions down to elementary operators, for a target to list among its own.

They apply only to static shapes. They are not tried for every target, since a runtime's kernel for
the whole operator is usually faster than their many nodes.
"""
