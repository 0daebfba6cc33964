"""Edits that cross the boundary of a nested graph: closing, inlining, and moving operands in."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from lowerdeck.ir import ops
from lowerdeck.ir.builder import SMALL_CONSTANT_BYTES, Builder, fold
from lowerdeck.ir.graph import Graph, Node, Value
from lowerdeck.ir.op import Attrs, Trait
from lowerdeck.ir.traversal import ancestors


def passed_operands(node: Node) -> Sequence[Value]:
    """Return the operands of a branch or a loop that become its graphs' inputs, in their order."""
    return node.inputs[len(node.inputs) - len(node.subgraphs[0].inputs) :]


def updated_operands(cond: Node, position: int) -> list[Value]:
    """Return the operands that a `cond` returns at a position, as they are or after some `put`.

    If that result is stored in such an operand's memory, the branch need not copy it.
    """
    operands = []
    for branch in cond.subgraphs:
        source = branch.outputs[position]
        while step := source.made_by(ops.put, ops.reinterpret):
            source = step.inputs[0]
        if source in branch.inputs:
            operands.append(passed_operands(cond)[branch.inputs.index(source)])
    return operands


def inner_inputs(value: Value) -> list[Value]:
    """Return the inputs of the branches and loops that a value is passed to."""
    return [
        inner
        for user in value.users
        if Trait.CONTROL_FLOW in user.op.traits
        for graph in user.subgraphs
        for x, inner in zip(passed_operands(user), graph.inputs, strict=True)
        if x is value
    ]


def deciding_inputs(body: Graph, value: Value) -> list[int]:
    """Return the positions of a `while_loop`'s inputs on which a value depends in any step."""
    positions: list[int] = []
    pending = [value]
    for each in pending:
        read = {each, *(x for node in ancestors([each]) for x in node.inputs)}
        found = [i for i, x in enumerate(body.inputs) if x in read and i not in positions]
        positions += found
        pending += [body.outputs[i] for i in found if i < len(body.outputs)]
    return positions


def first_invariant(node: Node) -> int:
    """Return the position of the first input of a node's graphs that is the same in every run."""
    return sum(vars(node.attrs).get(name, 0) for name in ("carried", "sequences"))


def close(*graphs: Graph) -> list[Value]:
    """Give the graphs one more input for each outer value that any of them reads.

    The outer values are returned, to be the last operands of the node that holds the graphs. A
    constant is copied instead, since each graph has values of its own.
    """
    outer: dict[Value, None] = {}
    for graph in graphs:
        own = {*graph.inputs, *(y for node in graph for y in node.outputs)}
        read = (x for node in (*graph, graph.end) for x in node.inputs)
        outer |= dict.fromkeys(x for x in read if x not in own)
    for graph in graphs:
        nodes = {*graph, graph.end}
        for x in outer:
            inner = Value(x.type, data=x.data, name=x.name if x.is_constant else "")
            graph.replace_uses(x, inner, [user for user in x.users if user in nodes])
            graph.inputs += [] if x.is_constant else [inner]
    return [x for x in outer if not x.is_constant]


def inline(b: Builder, graph: Graph, operands: Sequence[Value]) -> list[Value]:
    """Copy a nested graph's nodes to where `b` builds, and return what its outputs become.

    The copies keep their own origins and precisions. One that would fail on constants is not
    folded, since it may be in a branch that is never taken.
    """
    copies = dict(zip(graph.inputs, operands, strict=True))
    copies |= {x: Value(x.type, data=x.data, name=x.name) for x in graph.constants()}
    for node in graph:
        inputs, types = [copies[x] for x in node.inputs], [y.type for y in node.outputs]
        results: Sequence[Value] | None = None
        with contextlib.suppress(IndexError, RuntimeError):
            results = fold(node.op, inputs, node.attrs, types, SMALL_CONSTANT_BYTES)
        if results is None:
            b.created.append(copy_node(node, inputs))
            b.graph.insert(b.created[-1], b.before)
            results = b.created[-1].outputs
        copies.update(zip(node.outputs, results, strict=True))
    return [copies[y] for y in graph.outputs]


def copy_node(node: Node, operands: Sequence[Value]) -> Node:
    """Return a node like this one, but on other operands, and with copies of its nested graphs."""
    attrs = node.attrs
    if node.subgraphs:
        attrs = Attrs({name: _copied(each) for name, each in vars(attrs).items()})
    types = [y.type for y in node.outputs]
    return Node(node.op, operands, attrs, types, node.origin, node.precision)


def _copied(attribute: Any) -> Any:
    if not isinstance(attribute, Graph):
        return attribute
    copy = Graph(Value(x.type) for x in attribute.inputs)
    copy.set_results(inline(Builder(copy), attribute, copy.inputs))
    return copy


def drop_inputs(node: Node, positions: Collection[int]) -> None:
    """Remove the invariant inputs at these positions, which nothing reads, and their operands."""
    skipped = len(node.inputs) - len(node.subgraphs[0].inputs)
    for graph in node.subgraphs:
        graph.inputs = [x for position, x in enumerate(graph.inputs) if position not in positions]
    Graph.set_operands(node, [x for i, x in enumerate(node.inputs, -skipped) if i not in positions])


def trim_operands(graph: Graph) -> bool:
    """Leave each branch and loop of a graph only the invariant operands that it needs.

    A constant moves inside, where layers can have it as their weights. Repeated and unread operands
    are dropped. The result says whether any operand was.
    """
    has_changed = False
    for node in graph:
        if Trait.CONTROL_FLOW not in node.op.traits:
            continue
        operands, start = passed_operands(node), first_invariant(node)
        for nested in node.subgraphs:
            firsts: dict[Value, Value] = {}
            for x, inner in zip(operands[start:], nested.inputs[start:], strict=True):
                source = Value(x.type, data=x.data, name=x.name) if x.is_constant else inner
                nested.replace_uses(inner, firsts.setdefault(x, source))
        if unread := {
            position
            for position in range(start, len(operands))
            if not any(nested.inputs[position].users for nested in node.subgraphs)
        }:
            drop_inputs(node, unread)
            has_changed = True
    if has_changed:
        graph.erase_unused()
    return has_changed
