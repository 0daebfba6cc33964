"""Decompositions of branches and loops, for targets that lack some or all of them."""

from collections.abc import Sequence

import torch

from lowerdeck import limits
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Builder, Graph, Node, Precision, Value, close, inline, ops
from lowerdeck.ir.nesting import deciding_inputs
from lowerdeck.ir.untaken_branches import Branch, predicate_branches
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.cond)
def cond_by_predication(b: Builder, node: Node) -> Replacement:
    """Run both branches, and select their results by `where`. The branch that is not taken is kept
    from failing.
    """
    predicate, *operands = node.inputs
    results, branches = [], []
    for graph, is_taken in (
        (node.attrs.if_true, predicate),
        (node.attrs.if_false, b.logical_not(predicate)),
    ):
        start = len(b.created)
        results.append(inline(b, graph, operands))
        branches.append(Branch(is_taken, b.created[start:]))
    selected = [b.where(predicate, *choices) for choices in zip(*results, strict=True)]
    predicate_branches(b.graph, branches)
    return selected


@rewrite(ops.scan)
def scan_by_unrolling(b: Builder, node: Node) -> Replacement:
    """Repeat the body for each step, if their number is static."""
    carried, xs, invariant = _scan_operands(node)
    steps = xs[0].shape[0]
    # A recurrent layer has an unrolling of its own, whose limit is on all such layers together.
    if not isinstance(steps, int) or not steps or Precision.SEQUENCE in node.precision:
        return None
    _refuse_long_unrolling(node, steps)
    rows = {}
    for step in reversed(range(steps)) if node.attrs.reverse else range(steps):
        slices = [b.select(x, 0, step) for x in xs]
        results = inline(b, node.attrs.body, [*carried, *slices, *invariant])
        carried, rows[step] = results[: len(carried)], results[len(carried) :]
    return [*carried, *map(b.stack, zip(*(rows[step] for step in range(steps)), strict=True))]


@rewrite(ops.while_loop)
def while_loop_by_unrolling(b: Builder, node: Node) -> Replacement:
    """Repeat the body for each step, if constants alone decide their number, as a counter does."""
    carried, invariant = node.inputs[: node.attrs.carried], node.inputs[node.attrs.carried :]
    deciding = [0, *deciding_inputs(node.attrs.body, node.attrs.body.outputs[0])]
    if not all(node.inputs[position].is_constant for position in deciding):
        return None
    steps = 0
    while (goes_on := carried[0].data) is not None:
        if not goes_on:
            return carried
        steps += 1
        _refuse_long_unrolling(node, steps)
        carried = tuple(inline(b, node.attrs.body, [*carried, *invariant]))
    return None


@rewrite(ops.scan)
def scan_by_while_loop(b: Builder, node: Node) -> Replacement:
    """Count the steps in a `while_loop`, which reads each row by `take` and writes it by `put`."""
    initial, xs, invariant = _scan_operands(node)
    steps, count = xs[0].type.max_shape[0], len(initial)
    if not all(x.type.is_static for x in (*xs, *node.outputs)) or not steps:
        return None
    first, stop, stride = (steps - 1, -1, -1) if node.attrs.reverse else (0, steps, 1)
    empty = [
        b.broadcast(b.convert(b.tensor(0, y.type.real.dtype), y.quant), y.shape)
        for y in node.outputs[count:]
    ]
    operands = [b.constant(True), b.constant([first], torch.int32), *initial, *empty]
    body = Graph(Value(x.type) for x in operands)
    step = Builder.at(body, node, body.end)
    _, index, *carried = body.inputs
    # The clamp changes nothing, but shows the range analysis that counting cannot overflow.
    index = step.clamp(index, 0, steps - 1)
    rows = [step.squeeze(step.take(x, index, axis=0), 0) for x in xs]
    results = inline(step, node.attrs.body, [*carried[:count], *rows, *invariant])
    stacked = [
        step.put(whole, index, step.unsqueeze(row, 0), axis=0)
        for whole, row in zip(carried[count:], results[count:], strict=True)
    ]
    following = step.add(index, stride)
    goes_on = step.less(stop, following) if node.attrs.reverse else step.less(following, stop)
    body.set_results([step.reshape(goes_on, ()), following, *results[:count], *stacked])
    return b.emit(ops.while_loop, [*operands, *close(body)], body=body, carried=len(operands))[2:]


def _scan_operands(node: Node) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """Return a `scan`'s carried operands, its sequences, and its invariant operands."""
    start, stop = node.attrs.carried, node.attrs.carried + node.attrs.sequences
    return node.inputs[:start], node.inputs[start:stop], node.inputs[stop:]


def _refuse_long_unrolling(loop: Node, steps: int) -> None:
    size = steps * sum(1 for _ in loop.attrs.body)
    if steps > limits.UNROLLED_STEPS or size > limits.OPERATORS:
        raise UnsupportedError(
            f"This target has no such loop, and it would unroll to over {limits.UNROLLED_STEPS:,} "
            f"steps or {limits.OPERATORS:,} operators.\n  {loop.origin}\n"
            "  Compile fewer steps, and call the model repeatedly."
        )
