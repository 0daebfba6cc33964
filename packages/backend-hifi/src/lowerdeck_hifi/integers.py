"""The pass that rewrites quantized operators as nnlib's kernels, or as plain integer operators."""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, Rewrite, apply_rewrites, rewrite, rewrites_in
from lowerdeck.passes.integer import INTEGER_REWRITES, lower_to_integers, through_floats
from lowerdeck_hifi import conversions, gates, operators, quantized, recurrence
from lowerdeck_hifi.audio import quantized as transforms

# The shared rewrites of these operators keep sums in int32, which nnlib's kernels cannot return.
_REWRITTEN_HERE = (ops.conv, ops.matmul, ops.sum, ops.avg_pool, ops.resize_bilinear, ops.quantize)
_SHARED = [each for each in INTEGER_REWRITES if not any(map(each.applies_to, _REWRITTEN_HERE))]


@rewrite(*operators.ROUNDING)
def _round_once(b: Builder, node: Node) -> Replacement:
    """Set `rounds_once`, so that the interpreter rounds as an nnlib with SINGLE_ROUNDING does."""
    is_set = "rounds_once" in vars(node.attrs)
    return None if is_set else b.like(node, *node.inputs, rounds_once=True)


def lower_quantized(compilation: Compilation) -> None:
    for graph in compilation.module.graphs if compilation.scheme else ():
        # These go first, since tables would replace the gates. A cell needs its gates whole.
        apply_rewrites(graph, [*rewrites_in(recurrence), gates.cell_by_kernel])
        apply_rewrites(graph, [gates.curve_by_kernel])
        lower_to_integers(graph, [*rewrites_in(quantized, transforms, conversions), *_SHARED])
        leftovers = Rewrite(
            tuple({node.op for node in graph if not node.subgraphs}), through_floats
        )
        apply_rewrites(graph, [*rewrites_in(conversions), leftovers])
        if compilation.options["rounding"] == "single":
            apply_rewrites(graph, [_round_once])
