"""Recognizes RMS norms that a model spells out, as most language models do."""

from lowerdeck.ir import Graph, Node, Precision, dims, ops

_LEAST_TERMS = 8
"""PyTorch's sum of so many squares overflows before their mean is too large for XNNPACK's node."""


def mark_spelled_out(graph: Graph) -> None:
    """Mark the root in each `x * rsqrt(mean(x * x) + eps)` as a norm's, which needs no mending."""
    for node in graph:
        if node.op is ops.rsqrt and _is_root_of_norm(node):
            node.precision |= Precision.NORMALIZATION


def _is_root_of_norm(root: Node) -> bool:
    total, product = root.inputs[0].made_by(ops.add), root.output.only_user
    mean = total and total.inputs[1].is_constant and total.inputs[0].made_by(ops.mean)
    if not mean or not (square := mean.inputs[0].made_by(ops.mul)):
        return False
    x, other = square.inputs
    terms = dims.product(x.shape[axis] for axis in mean.attrs.axes)
    scales_x = product and product.op is ops.mul and x in product.inputs
    return bool(x is other and scales_x and dims.lower(terms) >= _LEAST_TERMS)
