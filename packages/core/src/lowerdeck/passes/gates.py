"""Computes a small recurrent step's gates together, to save each node's fixed cost."""

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite

_NODE_OVERHEAD_ELEMENTS = 256
"""A node's fixed cost, as the number of elements that a sigmoid computes in that time."""
_SHARED_NODES = 3
"""How many nodes a GRU's step saves by one sum for both of its gates."""


def share_sigmoids(graph: Graph) -> None:
    """Compute one sigmoid for the gates that are slices of one small tensor, or of two summed."""
    if apply_rewrites(graph, [_slice_of_sum]):
        merge_duplicates(graph)
    apply_rewrites(graph, [_slice_of_sigmoid])


@rewrite(ops.add)
def _slice_of_sum(b: Builder, node: Node) -> Replacement:
    """Rewrite a GRU's gate, which adds the same slice of two tensors, as a slice of their sum."""
    left, right = (x.made_by(ops.slice) for x in node.inputs)
    gate = node.output.only_user
    if not (left and right and gate and gate.op is ops.sigmoid):
        return None
    first, second = left.inputs[0], right.inputs[0]
    is_alike = first.type == second.type and left.attrs.key() == right.attrs.key()
    is_small = first.type.max_elements <= _SHARED_NODES * _NODE_OVERHEAD_ELEMENTS
    if not is_alike or not is_small or any(x.quant for x in (first, node.output, gate.output)):
        return None
    return b.like(left, b.add(first, second))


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
