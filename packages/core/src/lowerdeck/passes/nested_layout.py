"""Carries axis orders across the boundary of a branch or a loop, so that transposes can cancel.

Between two convolutions, a `cond` then takes and gives channels-last tensors as they are.
"""

from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops, passed_operands, updated_operands
from lowerdeck.ir.nesting import first_invariant
from lowerdeck.passes.permutations import Order, inverse
from lowerdeck.passes.rewriting import replace_node


def reorder_operands(graph: Graph, node: Node) -> bool:
    """Pass each transposed operand in its stored order, if a nested graph transposes it back."""
    if Trait.CONTROL_FLOW not in node.op.traits:
        return False
    has_changed = False
    for position in range(first_invariant(node), len(passed_operands(node))):
        order = _order_that_undoes(passed_operands(node)[position])
        if order and any(_is_read_in(each.inputs[position], order) for each in node.subgraphs):
            _reorder_input(graph, node, position, order)
            has_changed = True
    return has_changed


def reorder_results(graph: Graph, node: Node) -> bool:
    """Give or carry each result in the order that it is computed in, if that saves transposes."""
    orders = {i: order for i in range(len(node.outputs)) if (order := _better_order(node, i))}
    if not orders:
        return False
    for position, order in orders.items():
        if node.op is not ops.cond:
            _reorder_input(graph, node, position, order)
    for nested in node.subgraphs:
        inner = Builder.at(nested, node, nested.end)
        outputs = enumerate(nested.outputs)
        nested.set_results(
            [inner.transpose(y, orders[i]) if i in orders else y for i, y in outputs]
        )
    b = Builder.at(graph, node)
    results = enumerate(b.emit(node.op, node.inputs, **vars(node.attrs)))
    restored = [b.transpose(y, inverse(orders[i])) if i in orders else y for i, y in results]
    replace_node(graph, node, restored, "layout")
    return True


def _better_order(node: Node, position: int) -> Order | None:
    """Return the order to transpose a result by before it leaves its graphs, if any is better."""
    if position < vars(node.attrs).get("carried", 0):
        body: Graph = node.attrs.body
        order = _order_that_undoes(body.outputs[position])
        return order if order and _is_read_in(body.inputs[position], order) else None
    # A branch that passes an operand through, as it does state, must not start to move it.
    if node.op is not ops.cond or updated_operands(node, position):
        return None
    computed = (y for branch in node.subgraphs if not (y := branch.outputs[position]).is_constant)
    orders = list(map(_order_that_undoes, computed))
    order = next(filter(None, orders), None)
    is_better = order and (set(orders) == {order} or _is_read_in(node.outputs[position], order))
    return order if is_better else None


def _order_that_undoes(value: Value) -> Order | None:
    transpose = value.made_by(ops.transpose)
    return inverse(transpose.attrs.order) if transpose else None


def _is_read_in(value: Value, order: Order) -> bool:
    return any(user.op is ops.transpose and user.attrs.order == order for user in value.users)


def _reorder_input(graph: Graph, node: Node, position: int, order: Order) -> None:
    """Transpose an operand outside, and transpose it back at the start of each nested graph."""
    operands = list(node.inputs)
    index = len(operands) - len(passed_operands(node)) + position
    operands[index] = Builder.at(graph, node).transpose(operands[index], order)
    graph.set_operands(node, operands)
    for nested in node.subgraphs:
        old, nested.inputs[position] = nested.inputs[position], Value(operands[index].type)
        start = Builder.at(nested, node, next(iter(nested), nested.end))
        nested.replace_uses(old, start.transpose(nested.inputs[position], inverse(order)))
        nested.erase_unused()
