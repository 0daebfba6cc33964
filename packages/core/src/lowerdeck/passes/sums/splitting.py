"""The pass that splits every long float32 sum into short ones, in whichever operator it occurs."""

from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes.decompositions.arithmetic import (
    layer_norm_by_means,
    log_softmax_by_sum,
    rms_norm_by_mean,
)
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite
from lowerdeck.passes.sums.limits import MOST_TERMS_IN_LAYER, is_long_sum, is_plain_float32
from lowerdeck.passes.sums.pools import long_pool_by_sums, staged_pool_by_sums
from lowerdeck.passes.sums.products import (
    MOST_CANCELLING_TERMS,
    long_layer_in_blocks,
    long_matmul_in_blocks,
)
from lowerdeck.passes.sums.trees import mean_by_tree, sum_by_tree

_DECOMPOSITIONS = {
    ops.layer_norm: layer_norm_by_means,
    ops.rms_norm: rms_norm_by_mean,
    ops.log_softmax: log_softmax_by_sum,
}


def split_long_sums(graph: Graph) -> bool:
    """Split the long sums, and return whether there were any. The new nodes need legalizing."""
    softmaxes = [node for node in graph if node.op is ops.softmax and _is_long_softmax(node)]
    for node in softmaxes:
        _renormalize(graph, node)
    rewrites = [
        _long_reduction_by_tree,
        staged_pool_by_sums,
        long_pool_by_sums,
        _decompose_long_rows,
        long_matmul_in_blocks,
        long_layer_in_blocks,
    ]
    has_changed = bool(apply_rewrites(graph, rewrites) or softmaxes)
    if has_changed:
        merge_duplicates(graph)
    return has_changed


@rewrite(ops.sum, ops.mean)
def _long_reduction_by_tree(b: Builder, node: Node) -> Replacement:
    if not (is_plain_float32(node) and is_long_sum(node)):
        return None
    build = sum_by_tree if node.op is ops.sum else mean_by_tree
    return build(b, node.inputs[0], node.attrs.axes)


@rewrite(*_DECOMPOSITIONS)
def _decompose_long_rows(b: Builder, node: Node) -> Replacement:
    """Decompose a norm or `log_softmax` over long rows, so that its sums can be split."""
    is_long = node.output.type.max_shape[-1] > MOST_TERMS_IN_LAYER and is_plain_float32(node)
    return _DECOMPOSITIONS[node.op].function(b, node) if is_long else None


def _is_long_softmax(softmax: Node) -> bool:
    """Return whether a softmax has too many terms for one float32 accumulator.

    In attention the limit is higher, since the matrix product that follows is no more accurate.
    """
    readers = [
        reader
        for user in softmax.output.users
        for reader in (user.output.users if user.op is ops.reshape else [user])
    ]
    is_attention = all(reader.op is ops.matmul for reader in readers)
    most = MOST_CANCELLING_TERMS if is_attention else MOST_TERMS_IN_LAYER
    return softmax.output.type.max_shape[-1] > most and is_plain_float32(softmax)


def _renormalize(graph: Graph, softmax: Node) -> None:
    """Divide a softmax by its own sum, which cancels the error of the sum inside its kernel."""
    b, weights = Builder.at(graph, softmax, before=softmax.next), softmax.output
    readers = list(weights.users)
    graph.replace_uses(weights, b.div(weights, b.sum(weights, axes=[weights.rank - 1])), readers)
