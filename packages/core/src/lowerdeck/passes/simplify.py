"""The clean-up that all targets share."""

from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes.complex_numbers import split_complex
from lowerdeck.passes.constants import folding
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.layout import choose_layouts
from lowerdeck.passes.permutations import moves_data
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite, rewrites_in
from lowerdeck.passes.simplifications import algebra, attention, checks, layers, movement

_RULES = rewrites_in(movement, algebra, layers, attention, checks)

# A transpose crosses one reshape in each round, and real blocks have few.
_MOST_LAYOUT_ROUNDS = 6


def simplify(graph: Graph, fold_limit_bytes: int) -> None:
    """Split complex tensors, fold constants, rewrite, merge duplicates and remove transposes.

    The rewrites are identities of real numbers, so a quantized graph only has duplicates merged.
    """
    if any(value.quant for node in graph for value in (*node.inputs, *node.outputs)):
        merge_duplicates(graph)
        return
    split_complex(graph)
    rules = [folding(fold_limit_bytes), *_RULES]
    apply_rewrites(graph, rules)
    merge_duplicates(graph)
    for _ in range(_MOST_LAYOUT_ROUNDS):
        if not choose_layouts(graph):
            break
        apply_rewrites(graph, rules)
        merge_duplicates(graph)
    apply_rewrites(graph, [*rules, transpose_as_reshape])
    merge_duplicates(graph)


@rewrite(ops.transpose)
def transpose_as_reshape(b: Builder, node: Node) -> Replacement:
    """Moving axes of size 1 moves no data. This comes last, as it hides the order from layout."""
    (x,) = node.inputs
    return None if moves_data(x.shape, node.attrs.order) else b.reshape(x, node.output.shape)
