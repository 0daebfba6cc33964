"""The `simplify` pass, which cleans up a graph for every target."""

from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.ir.nesting import trim_operands
from lowerdeck.passes.complex_numbers import split_complex
from lowerdeck.passes.constants import folding
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.layout import choose_layouts
from lowerdeck.passes.nested_layout import reorder_operands, reorder_results
from lowerdeck.passes.permutations import moves_data
from lowerdeck.passes.rewriting import Replacement, Rewrite, apply_rewrites, rewrite, rewrites_in
from lowerdeck.passes.simplifications import (
    algebra,
    attention,
    checks,
    control_flow,
    layers,
    movement,
)

_SIMPLIFICATIONS = rewrites_in(movement, algebra, layers, attention, checks, control_flow)

# A transpose crosses one reshape in each round, and the blocks of common models have few.
_MOST_LAYOUT_ROUNDS = 6


def simplify(graph: Graph, fold_limit_bytes: int) -> None:
    """Split complex tensors, fold constants, simplify, merge duplicates and remove transposes.

    Nested graphs are simplified too. The simplifications hold only without rounding to a scale, so
    in a quantized graph only duplicates are merged.
    """
    _simplify_nest(graph, folding(fold_limit_bytes), folding(fold_limit_bytes, may_not_run=True))


def _simplify_nest(graph: Graph, fold: Rewrite, fold_inside: Rewrite) -> None:
    """Simplify from the outside in, so that constants reach the layers that read them."""
    _simplify_own_nodes(graph, fold)
    if not any(node.subgraphs for node in graph):
        return
    trim_operands(graph)

    def simplify_inside(node: Node) -> None:
        for nested in node.subgraphs:
            _simplify_nest(nested, fold_inside, fold_inside)

    for node in graph:
        simplify_inside(node)
    for _ in range(_MOST_LAYOUT_ROUNDS):
        has_changed = False
        for node in graph:
            for reorder in (reorder_operands, reorder_results):
                if node.subgraphs and reorder(graph, node):
                    simplify_inside(node)
                    has_changed = True
        _simplify_own_nodes(graph, fold)
        if not has_changed:
            break
    trim_operands(graph)


def _simplify_own_nodes(graph: Graph, fold: Rewrite) -> None:
    if any(value.quant for node in graph for value in (*node.inputs, *node.outputs)):
        merge_duplicates(graph)
        return
    split_complex(graph)
    rewrites = [fold, *_SIMPLIFICATIONS]
    apply_rewrites(graph, rewrites)
    merge_duplicates(graph)
    for _ in range(_MOST_LAYOUT_ROUNDS):
        if not choose_layouts(graph):
            break
        apply_rewrites(graph, rewrites)
        merge_duplicates(graph)
    if apply_rewrites(graph, [*rewrites, transpose_as_reshape]):
        merge_duplicates(graph)


@rewrite(ops.transpose)
def transpose_as_reshape(b: Builder, node: Node) -> Replacement:
    """Rewrite a transpose that moves only axes of size 1 as a reshape.

    This runs last, because `choose_layouts` cannot read an axis order from a reshape.
    """
    (x,) = node.inputs
    return None if moves_data(x.shape, node.attrs.order) else b.reshape(x, node.output.shape)
