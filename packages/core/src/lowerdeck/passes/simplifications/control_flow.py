"""Simplifies branches and loops: decided ones, results that are known or unread, and reversals."""

from collections.abc import Sequence

from lowerdeck.ir import Builder, Node, Value, inline, ops, passed_operands
from lowerdeck.passes.constants import integers
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.cond)
def decided_branch(b: Builder, node: Node) -> Replacement:
    """Replace a `cond` whose predicate is a constant by the branch that it takes."""
    predicate, *operands = node.inputs
    if predicate.data is None:
        return None
    return inline(b, node.attrs.if_true if predicate.data else node.attrs.if_false, operands)


@rewrite(ops.while_loop, ops.scan)
def loop_without_steps(b: Builder, node: Node) -> Replacement:
    """Replace a loop that never runs by its initial values, and by empty sequences."""
    count, first = node.attrs.carried, node.inputs[0]
    if node.op is ops.while_loop:
        return node.inputs[:count] if first.data is not None and not first.data else None
    if ops.most_runs(node):
        return None
    return [*node.inputs[:count], *(b.full(y.shape, 0, y.dtype) for y in node.outputs[count:])]


@rewrite(ops.cond)
def same_in_both_branches(b: Builder, node: Node) -> Replacement:
    """Read an operand itself, where both branches return it unchanged."""
    operand_of = {
        x: operand
        for branch in node.subgraphs
        for x, operand in zip(branch.inputs, passed_operands(node), strict=True)
    }
    pairs = zip(*(branch.outputs for branch in node.subgraphs), strict=True)
    results = [
        operand_of[x] if y.users and x in operand_of and operand_of[x] is operand_of.get(z) else y
        for y, (x, z) in zip(node.outputs, pairs, strict=True)
    ]
    return None if tuple(results) == node.outputs else results


@rewrite(ops.cond, ops.scan)
def drop_unread_results(b: Builder, node: Node) -> Replacement:
    """Stop computing the results that nothing reads, unless they are carried."""
    carried = vars(node.attrs).get("carried", 0)
    kept = [i for i, y in enumerate(node.outputs) if y.users or i < carried] or [0]
    if len(kept) == len(node.outputs):
        return None
    for graph in node.subgraphs:
        graph.set_results(graph.outputs[i] for i in kept)
        graph.erase_unused()
    results = dict(zip(kept, b.emit(node.op, node.inputs, **vars(node.attrs)), strict=True))
    return [results.get(i, y) for i, y in enumerate(node.outputs)]


@rewrite(ops.while_loop, ops.scan)
def unchanged_carry_as_invariant(b: Builder, node: Node) -> Replacement:
    """Pass a carried value that no step changes as an invariant operand, which needs no copy."""
    body, count = node.attrs.body, node.attrs.carried
    candidates = range(1 if node.op is ops.while_loop else 0, count)
    position = next((i for i in candidates if body.outputs[i] is body.inputs[i]), None)
    if position is None or len(body.outputs) == 1:
        return None

    def moved_last(values: Sequence[Value]) -> list[Value]:
        return [*values[:position], *values[position + 1 :], values[position]]

    body.inputs = moved_last(body.inputs)
    body.set_results(moved_last(body.outputs)[:-1])
    attrs = vars(node.attrs) | {"carried": count - 1}
    results = b.emit(node.op, moved_last(node.inputs), **attrs)
    return [*results[:position], node.inputs[position], *results[position:]]


@rewrite(ops.scan)
def scan_in_other_direction(b: Builder, node: Node) -> Replacement:
    """Run a `scan` over flipped sequences in the other direction, as torch's `reverse` means."""
    start, stop = node.attrs.carried, node.attrs.carried + node.attrs.sequences
    flips = [flip for x in node.inputs[start:stop] if (flip := _flip_that_made(x))]
    if len(flips) < node.attrs.sequences:
        return None
    operands = [*node.inputs[:start], *(flip.inputs[0] for flip in flips), *node.inputs[stop:]]
    results = b.emit(ops.scan, operands, **vars(node.attrs) | {"reverse": not node.attrs.reverse})
    return [*results[:start], *(b.take(y, flips[0].inputs[1], axis=0) for y in results[start:])]


@rewrite(ops.take)
def cancel_flips(b: Builder, node: Node) -> Replacement:
    """Remove two flips of the first axis in a row."""
    first = _flip_that_made(node.inputs[0]) if node.inputs[0].made_by(ops.take) else None
    return first.inputs[0] if first and _flip_that_made(node.output) else None


def _flip_that_made(value: Value) -> Node | None:
    """Return the producer of a value, if that reverses the order of its operand's rows."""
    take = value.made_by(ops.take)
    if not take or take.attrs.axis or take.inputs[1].shape != take.inputs[0].shape[:1]:
        return None
    indices, length = take.inputs[1], value.shape[0]
    if isinstance(length, int):
        return take if integers(indices) == list(reversed(range(length))) else None
    difference = indices.made_by(ops.sub)
    if not difference or not difference.inputs[1].made_by(ops.iota):
        return None
    last = difference.inputs[0].before_reshapes().made_by(ops.size_value)
    return take if last and last.attrs.size == length - 1 else None
