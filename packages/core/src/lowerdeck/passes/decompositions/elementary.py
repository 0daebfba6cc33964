"""Decompositions for targets that have only elementary operators on static shapes.

A target lists these among its own. They are not tried for every target, since a runtime's kernel
for the whole operator usually beats their many pieces.
"""

import functools

from lowerdeck.ir import Builder, Node
from lowerdeck.passes.decompositions import foreign, functions, reductions, windows
from lowerdeck.passes.rewriting import Replacement, Rewrite, rewrites_in


def _on_static_shapes(rewrite: Rewrite) -> Rewrite:
    @functools.wraps(rewrite.function)
    def guarded(b: Builder, node: Node) -> Replacement:
        is_static = all(value.type.is_static for value in (*node.inputs, *node.outputs))
        return rewrite.function(b, node) if is_static else None

    return Rewrite(rewrite.roots, guarded)


ELEMENTARY_DECOMPOSITIONS = list(
    map(_on_static_shapes, rewrites_in(functions, reductions, windows, foreign))
)
