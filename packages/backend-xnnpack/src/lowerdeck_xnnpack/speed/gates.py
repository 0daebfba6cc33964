"""The gates of a recurrent step, which are so small that each node costs more than its work."""

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite

_ELEMENTS_A_NODE = 256
"""A node's overhead, in elements of a sigmoid."""


def share_sigmoids(graph: Graph) -> None:
    for each in (graph, *(node.body for node in graph if node.body)):
        apply_rewrites(each, [_slice_of_sigmoid])


@rewrite(ops.sigmoid)
def _slice_of_sigmoid(b: Builder, node: Node) -> Replacement:
    """Sigmoids of several slices of one tensor become slices of its one sigmoid."""
    cut = node.inputs[0].made_by(ops.slice)
    if not cut or not (producer := cut.inputs[0].producer):
        return None
    whole = cut.inputs[0]
    if whole.quant or node.output.quant:
        return None
    shared = producer.next
    if shared.op is ops.sigmoid and shared.inputs[0] is whole and not shared.output.quant:
        return b.like(cut, shared.output)
    if not _is_worth_sharing(whole):
        return None
    # Straight after the tensor, where all of its slices can read it and the next gate finds it.
    return b.like(cut, Builder.at(b.graph, node, before=producer.next).sigmoid(whole))


def _is_worth_sharing(whole: Value) -> bool:
    gates = [
        cut.output.type.max_elements
        for cut in whole.users
        if cut.op is ops.slice and (user := cut.output.only_user) and user.op is ops.sigmoid
    ]
    return len(gates) > 1 and (
        whole.type.max_elements - sum(gates) <= _ELEMENTS_A_NODE * (len(gates) - 1)
    )
