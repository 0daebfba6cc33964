"""Offers to compute a large linear layer transposed, with its weights as the left operand.

XNNPACK reads a layer's weights from memory all at once, for its first few rows, and computes little
meanwhile. As the left operand they are read a few rows at a time, between products, which hides the
wait. That costs a transpose and depends on the caches, so only timing picks this form.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite

_LEAST_WEIGHTS = 1 << 17
_LEAST_ROWS = 16


def choose_forms(graph: Graph, compilation: Compilation) -> None:
    """Choose a form for the large float linear layers of each shape.

    Layers of one shape are timed together, since one layer alone would keep its weights cached.
    """
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in filter(_is_large_layer, graph):
        alike[node.inputs[0].shape, node.inputs[1].shape].append(node)
    costs = {"plain": 0.0, "transposed": math.inf}
    chosen = {
        layer
        for layers in alike.values()
        if compilation.choices.choose("linear", layers, costs) == "transposed"
        for layer in layers
    }

    @rewrite(ops.linear)
    def linear_transposed(b: Builder, node: Node) -> Replacement:
        if node not in chosen:
            return None
        x, weight, bias = node.inputs
        columns = b.matmul(weight, b.flatten(x, 0, x.rank - 1), transpose_b=True)
        return b.add(b.reshape(b.swap_axes(columns, 0, 1), node.output.shape), bias)

    if chosen:
        apply_rewrites(graph, [linear_transposed])


def _is_large_layer(node: Node) -> bool:
    if node.op is not ops.linear or not node.output.type.is_static:
        return False
    (x, weight, bias), values = node.inputs, (*node.inputs, node.output)
    is_float = all(each.dtype == torch.float32 and not each.quant for each in values)
    has_own_weights = weight.is_constant and weight.only_user and bias.is_constant
    is_large = weight.type.max_elements >= _LEAST_WEIGHTS
    return bool(
        is_float and has_own_weights and is_large and math.prod(x.shape[:-1]) >= _LEAST_ROWS
    )
