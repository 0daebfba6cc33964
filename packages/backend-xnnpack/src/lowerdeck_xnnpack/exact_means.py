"""The pass that makes float means and average pools divide by their counts, as PyTorch's do.

XNNPACK's pools multiply by the reciprocal, so a mean of 41 ones would be just below 1. The pass
follows quantization, so that a quantized pool stays one node.
"""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, dims, ops
from lowerdeck.passes import (
    Pass,
    Replacement,
    apply_rewrites,
    avg_pool_by_sums,
    is_long_sum,
    is_plain_float32,
    mean_by_tree,
    needs_division,
    rewrite,
)
from lowerdeck_xnnpack.decompositions.reductions import as_image
from lowerdeck_xnnpack.decompositions.sums import padded_mean


@rewrite(ops.mean)
def _mean_by_division(b: Builder, node: Node) -> Replacement:
    """Compute a mean with a pool whose reciprocal is exact, followed by a true division."""
    if not is_plain_float32(node) or is_long_sum(node) or not needs_division(node):
        return None
    (x,), axes = node.inputs, node.attrs.axes
    if not isinstance(count := dims.product(x.shape[axis] for axis in axes), int):
        return mean_by_tree(b, x, axes)
    mean, padded_count = padded_mean(b, as_image(b, node))
    return b.reshape(b.div(mean, count / padded_count), node.output.shape)


def _divide_by_counts(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [_mean_by_division, avg_pool_by_sums])


EXACT_MEANS = Pass("exact-means", _divide_by_counts)
"""The pass that makes means exact. It runs before `legalize`."""
