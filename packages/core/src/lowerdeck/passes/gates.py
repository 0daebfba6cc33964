"""Shares one sigmoid among a small recurrent step's gates, to save each node's fixed cost."""

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite

_NODE_OVERHEAD_ELEMENTS = 256
"""A node's fixed cost, as the number of elements that a sigmoid computes in that time."""


def share_sigmoids(graph: Graph) -> None:
    """Compute one sigmoid for the gates that are slices of one small tensor."""
    apply_rewrites(graph, [_slice_of_sigmoid])


@rewrite(ops.sigmoid)
def _slice_of_sigmoid(b: Builder, node: Node) -> Replacement:
    """Rewrite the sigmoids of several slices of one tensor as slices of a single sigmoid."""
    slice_ = node.inputs[0].made_by(ops.slice)
    if not slice_ or not (producer := slice_.inputs[0].producer):
        return None
    whole = slice_.inputs[0]
    if whole.quant or node.output.quant:
        return None
    shared = producer.next
    if shared.op is ops.sigmoid and shared.inputs[0] is whole and not shared.output.quant:
        return b.like(slice_, shared.output)
    if not _is_worth_sharing(whole):
        return None
    # Put the sigmoid directly after the producer, where the next gate's rewrite finds it.
    return b.like(slice_, Builder.at(b.graph, node, before=producer.next).sigmoid(whole))


def _is_worth_sharing(whole: Value) -> bool:
    gates = [
        slice_.output.type.max_elements
        for slice_ in whole.users
        if slice_.op is ops.slice and (user := slice_.output.only_user) and user.op is ops.sigmoid
    ]
    return len(gates) > 1 and (
        whole.type.max_elements - sum(gates) <= _NODE_OVERHEAD_ELEMENTS * (len(gates) - 1)
    )
