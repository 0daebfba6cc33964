"""Offers float linear layers the forms of a pointwise convolution.

Those forms read the weights in another order, or with another kernel. Which is best depends on the
caches and the vectors of a processor, so only timing picks one.
"""

import math
from collections import defaultdict

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import Replacement, apply_rewrites, is_plain_float32, rewrite
from lowerdeck_xnnpack.speed import blocks, tail, transposed, wide_kernel

_FORMS = {
    "blocks": (blocks.can_split, blocks.convolve_by_blocks),
    "tail": (tail.has_tail, tail.convolve_with_tail),
    "transposed": (transposed.can_transpose, transposed.multiply_transposed),
    "indirect": (wide_kernel.can_run_indirectly, wide_kernel.convolve_indirectly),
    "full_tile": (wide_kernel.can_fill_tile, wide_kernel.convolve_with_full_tile),
}
"""For each form, the function that says which shapes it suits, and the one that builds it."""
_STRIDE, _PADDING = (1, 1), ((0, 0), (0, 0))


def choose_forms(graph: Graph, compilation: Compilation) -> None:
    """Choose a form for the float linear layers of each shape.

    Layers of one shape are timed together, since one layer alone would keep its weights cached.
    """
    alike: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node in filter(_is_plain_layer, graph):
        rows = math.prod(node.output.type.max_shape[:-1])
        alike[rows, *node.inputs[1].type.max_shape].append(node)
    chosen: dict[Node, str] = {}
    for (rows, outputs, inputs), layers in alike.items():
        sizes = (1, 1, rows, outputs), (outputs, 1, 1, inputs), _STRIDE
        costs = {name: math.inf for name, (suits, _) in _FORMS.items() if suits(*sizes)}
        if compilation.optimize == "size":
            # This is the only form that adds weights.
            costs.pop("full_tile", None)
        if (form := compilation.choices.choose("linear", layers, {"plain": 0, **costs})) in _FORMS:
            chosen |= dict.fromkeys(layers, form)

    @rewrite(ops.linear)
    def linear_in_chosen_form(b: Builder, node: Node) -> Replacement:
        if node not in chosen:
            return None
        (x, weight, bias), (_, build) = node.inputs, _FORMS[chosen[node]]
        assert weight.data is not None
        image = b.with_rank(b.flatten(x, 0, x.rank - 1), 4)
        y = build(b, image, weight.data[:, None, None], bias, _STRIDE, _PADDING)
        return b.reshape(y, node.output.shape)

    if chosen:
        apply_rewrites(graph, [linear_in_chosen_form])


def _is_plain_layer(node: Node) -> bool:
    """Return whether a node is a static float32 linear layer with weights of its own."""
    if node.op is not ops.linear or not node.output.type.is_static or not is_plain_float32(node):
        return False
    _, weight, bias = node.inputs
    return weight.is_constant and weight.only_user is node and bias.is_constant
