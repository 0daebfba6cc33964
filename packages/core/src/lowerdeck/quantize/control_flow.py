"""Decides what is quantized in branches and loops, and in which types their results are."""

from collections.abc import Callable, Collection, Iterator

import torch

from lowerdeck.backend import Floats, Scheme
from lowerdeck.ir import Graph, Node, Precision, Trait, Value, ops
from lowerdeck.ir.nesting import deciding_inputs
from lowerdeck.ir.traversal import ancestors
from lowerdeck.quantize.layer_schemes import LayerSchemes
from lowerdeck.quantize.selection import Selection, is_float32
from lowerdeck.quantize.summary import Mend


def select_with_nested(
    graph: Graph, scheme: Scheme, select: Callable[[Graph], Selection]
) -> Selection:
    """Return one selection for a method's graph and all of its nested ones."""
    selection = select(graph)
    for node in graph:
        for nested in node.subgraphs:
            inner = select_with_nested(nested, scheme, select)
            if Trait.CONTROL_FLOW not in node.op.traits:
                # Calibration does not see into such a node, so only what needs no range is kept.
                inner.weights = {k: v for k, v in inner.weights.items() if k not in inner.static}
                inner.static = {}
            selection.include(inner)
        if Trait.CONTROL_FLOW in node.op.traits and scheme.policy.floats is not Floats.NATIVE:
            for position, y in enumerate(node.outputs):
                if is_float32(y) and (dtype := _result_type(node, position, scheme, selection)):
                    selection.nested_results[y] = dtype
    return selection


def _result_type(
    node: Node, position: int, scheme: Scheme, selection: Selection
) -> torch.dtype | None:
    """Return the widest type in which a node's graphs compute a result. None means float."""
    types = []
    for y in (graph.outputs[position] for graph in node.subgraphs):
        if y.producer and (own := selection.static.get(y.producer)):
            types.append(own.policy.result_type(y.producer) or own.activations)
        elif y.producer:
            types.append(selection.nested_results.get(y))
    integers = [dtype for dtype in types if dtype and not dtype.is_floating_point]
    if len(integers) < len(types):
        return None
    return max(integers, key=lambda dtype: dtype.itemsize, default=scheme.activations)


def keep_unseen_graphs_in_float(
    graph: Graph, entered: Collection[Graph], selection: Selection
) -> Mend | None:
    """Leave in float each branch and loop body that calibration never ran, and so has no ranges."""
    unseen = [
        node
        for nested in graph.all_graphs()
        if nested is not graph and nested not in entered
        for node in nested
        if node in selection.static
    ]
    for node in unseen:
        node.precision |= Precision.FLOAT32
    why = "no calibration batch runs it"
    return Mend.of("Left a branch or a loop in float", why, unseen) if unseen else None


def keep_open_ended_loops_in_float(graph: Graph, schemes: LayerSchemes) -> Mend | None:
    """Leave in float the nodes that decide when a `while_loop` ends, unless integers bound it.

    Rounding can keep a change from falling below a tolerance, and clipping can keep a sum from
    reaching a limit. Such a loop would then never end, on some input that no check has tried.
    """
    nodes = [
        node
        for loop in graph.all_nodes()
        if loop.op is ops.while_loop
        for node in _nodes_that_may_prevent_the_end(loop.attrs.body)
        if schemes.scheme_for(node) and not schemes.is_named_by_user(node)
    ]
    for node in nodes:
        node.precision |= Precision.FLOAT32
    why = "only floats decide when it ends, and rounding could keep it from ending"
    change = "Left a `while_loop` without a limit on its steps in float"
    return Mend.of(change, why, nodes) if nodes else None


def _nodes_that_may_prevent_the_end(body: Graph) -> Iterator[Node]:
    """Yield the float nodes on which a loop's condition depends, unless a term of it counts."""

    def carried_sources(value: Value) -> list[Value]:
        return [body.outputs[i] for i in deciding_inputs(body, value) if i < len(body.outputs)]

    def float_sources(value: Value) -> set[Node]:
        nodes = ancestors([value, *carried_sources(value)])
        return {node for node in nodes if any(map(is_float32, (*node.inputs, *node.outputs)))}

    goes_on = body.outputs[0]
    if not any(carried_sources(term) and not float_sources(term) for term in _terms(goes_on)):
        for node in filter(float_sources(goes_on).__contains__, body):
            yield node
            yield from (inner for nested in node.subgraphs for inner in nested.all_nodes())


def _terms(condition: Value) -> list[Value]:
    """Return the booleans that must all be true for a condition to be."""
    node = condition.made_by(ops.logical_and, ops.reshape)
    return [term for x in node.inputs for term in _terms(x)] if node else [condition]
