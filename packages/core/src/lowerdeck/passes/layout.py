"""Removes transposes by choosing an axis order for each region of layout-independent operators.

Elementwise operators, reductions, concatenations and the like work in any axis order. A connected
region of them is given the order that leaves the fewest bytes to transpose at its boundary. Between
two convolutions that order is channels-last, and no transpose is left.
"""

from collections.abc import Sequence
from typing import Any

from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops
from lowerdeck.passes.permutations import Order, compose, inverse, moves_data
from lowerdeck.passes.rewriting import replace_node
from lowerdeck.passes.simplifications.movement import merged_transpose

_PER_AXIS_ATTRS = ("shape", "starts", "sizes", "steps", "padding")
_PER_AXIS_OPS = (ops.concat, ops.pad, ops.slice, ops.broadcast, ops.cumsum, ops.put)


def choose_layouts(graph: Graph) -> int:
    """Reorder the axes of each region where that saves transposes, and return how many changed."""
    if not any(node.op is ops.transpose for node in graph):
        return 0
    reordered = 0
    for region in _regions(graph):
        if order := _best_order(region):
            _reorder(graph, region, order)
            reordered += 1
    return reordered


def _is_layout_independent(node: Node) -> bool:
    if not node.outputs or node.output.rank < 2:
        return False
    if node.op is ops.take:
        return node.inputs[1].rank == 1
    return bool(node.op.traits & (Trait.ELEMENTWISE | Trait.REDUCTION)) or node.op in _PER_AXIS_OPS


def _data(node: Node) -> list[Value]:
    """Return the operands that have the result's axes, which leaves out indices."""
    return [value for value in node.inputs if value.rank == node.output.rank]


def _regions(graph: Graph) -> list[list[Node]]:
    """Group the layout-independent nodes into connected regions, by union-find."""
    leader = {node: node for node in graph if _is_layout_independent(node)}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in leader:
        for value in _data(node):
            if value.producer in leader:
                assert value.producer
                leader[find(node)] = find(value.producer)
    regions: dict[Node, list[Node]] = {}
    for node in leader:
        regions.setdefault(find(node), []).append(node)
    return list(regions.values())


def _best_order(region: Sequence[Node]) -> Order | None:
    """Return the order to transpose all of a region's values by, or None to leave them."""
    members = set(region)
    operands = dict.fromkeys(
        value for node in region for value in _data(node) if not value.is_constant
    )
    # A transpose from the region back into it stays, whatever the order.
    transposes = filter(None, (value.made_by(ops.transpose) for value in operands))
    members |= {node for node in transposes if node.inputs[0].producer in members}
    entries = {
        value: _orders_read(value, members) for value in operands if value.producer not in members
    }
    exits = {
        node.output: orders for node in region if (orders := _orders_read(node.output, members))
    }
    identity = tuple(range(region[0].output.rank))
    hoisting = [order for orders in exits.values() for order in sorted(orders)]
    # On a tie the first wins: moving transposes later lets layers fuse with what follows them.
    sinking = [order for order in map(_stored_order, entries) if order != identity]
    candidates = list(dict.fromkeys([*sinking, identity, *hoisting]))
    if len(candidates) == 1:
        return None

    def cost(order: Order) -> int:
        entering = (
            _cost(value, _stored_order(value), order)
            for value, available in entries.items()
            if order not in available
        )
        leaving = (
            _cost(value, order, wanted) for value, orders in exits.items() for wanted in orders
        )
        return sum(entering) + sum(leaving)

    best = min(candidates, key=cost)
    return None if best == identity else best


def _stored_order(value: Value) -> Order:
    """Return the order that undoes the transpose that made a value, or the identity if none did."""
    source = value.made_by(ops.transpose)
    return inverse(source.attrs.order) if source else tuple(range(value.rank))


def _orders_read(value: Value, members: set[Node]) -> set[Order]:
    """Return the axis orders in which nodes outside a region read a value."""
    identity = tuple(range(value.rank))
    outside = (user for user in value.users if user not in members)
    return {user.attrs.order if user.op is ops.transpose else identity for user in outside}


def _cost(value: Value, have: Order, want: Order) -> int:
    """Return the number of bytes moved to get from one axis order of a value to another."""
    held = tuple(value.shape[axis] for axis in have)
    return value.type.max_bytes if moves_data(held, compose(inverse(have), want)) else 0


def _reorder(graph: Graph, region: Sequence[Node], order: Order) -> None:
    """Wrap each node in a transpose and its inverse, merging each with any transpose beside it."""
    for node in region:
        changes: dict[str, Any] = {}
        for name, attribute in vars(node.attrs).items():
            if name in _PER_AXIS_ATTRS:
                changes[name] = [attribute[axis] for axis in order]
            elif name == "axes":
                changes[name] = sorted(map(order.index, attribute))
            elif name == "axis":
                changes[name] = order.index(attribute)
        b = Builder.at(graph, node)
        inputs = [merged_transpose(b, x, order) if x.rank == len(order) else x for x in node.inputs]
        restored = b.transpose(b.like(node, *inputs, **changes), inverse(order))
        replace_node(graph, node, [restored], "layout")
        for user in [user for user in restored.users if user.op is ops.transpose]:
            merged = merged_transpose(Builder.at(graph, user), restored, user.attrs.order)
            replace_node(graph, user, [merged], "layout")
