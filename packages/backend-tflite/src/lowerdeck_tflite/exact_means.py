"""The pass that makes float means and average pools divide by their counts, as PyTorch's do.

XNNPACK multiplies by the reciprocal, so a mean of 41 ones would be just below 1. The pass follows
quantization, so that a quantized mean or pool stays one operator.
"""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, dims, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    avg_pool_by_sums,
    is_long_sum,
    is_plain_float32,
    needs_division,
    rewrite,
    staged_pool_by_sums,
)


@rewrite(ops.mean)
def _mean_by_division(b: Builder, node: Node) -> Replacement:
    """Compute a mean as a sum and a division, if its last bit matters."""
    if not is_plain_float32(node) or is_long_sum(node) or not needs_division(node):
        return None
    (x,), axes = node.inputs, node.attrs.axes
    return b.div(b.sum(x, axes=axes), dims.product(x.shape[axis] for axis in axes))


def divide_by_counts(compilation: Compilation, uses_reciprocals: bool) -> None:
    """Rewrite the means and pools that the runtime would round twice."""
    further = [_mean_by_division, avg_pool_by_sums] if uses_reciprocals else []
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [staged_pool_by_sums, *further])
