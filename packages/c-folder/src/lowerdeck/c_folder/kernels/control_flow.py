"""Lowers branches and loops to C's `if`, `while` and `for`."""

from dataclasses import replace

from lowerdeck.backend import lowering
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels.rules import not_quantized
from lowerdeck.c_folder.plan import Pointer
from lowerdeck.ir import Node, Value, ops, updated_operands


@lowering(ops.cond, exempt_from=[not_quantized], note="An `if` in the C.")
def cond(out: Emitter, node: Node) -> None:
    """Lower a `cond`. A result takes the memory of the operand that it updates, if that is free."""
    predicate, *operands = map(out.at, node.inputs)
    free = [x for x in node.inputs[1:] if out.is_last_read(x, node)]
    writable = list(map(out.at, free))
    results = []
    for position, y in enumerate(node.outputs):
        if updated := next((x for x in updated_operands(node, position) if x in free), None):
            free.remove(updated)
        results.append(out.at(updated) if updated else out.allocate(y))
    out.branch(
        predicate,
        lambda: out.run_nested(node.attrs.if_true, operands, results, writable),
        lambda: out.run_nested(node.attrs.if_false, operands, results, writable),
    )
    _bind_results(out, node, results)


@lowering(ops.while_loop, exempt_from=[not_quantized], note="A `while` loop in the C.")
def while_loop(out: Emitter, node: Node) -> None:
    carried = _carried_buffers(out, node)
    invariant = map(out.at, node.inputs[len(carried) :])
    with out.repeating_while(carried[0]):
        out.run_nested(node.attrs.body, [*carried, *invariant], carried, writable=carried)
    _bind_results(out, node, carried)


@lowering(ops.scan, exempt_from=[not_quantized], note="A `for` loop in the C.")
def scan(out: Emitter, node: Node) -> None:
    body, steps, carried = node.attrs.body, ops.most_runs(node), _carried_buffers(out, node)
    start, stop = len(carried), len(carried) + node.attrs.sequences
    stacked = list(map(out.allocate, node.outputs[start:]))

    def at_step(whole: Pointer, row: Value) -> Pointer:
        size = row.type.max_bytes
        if node.attrs.reverse:
            return replace(whole, offset=whole.offset + (steps - 1) * size, step_stride=-size)
        return replace(whole, step_stride=size)

    with out.repeating(steps):
        # Each row is copied, since a slice of a sequence may be unaligned.
        rows = [
            out.copy(out.allocate(row), at_step(out.at(x), row), row.type.max_bytes)
            for x, row in zip(node.inputs[start:stop], body.inputs[start:stop], strict=True)
        ]
        inputs = [*carried, *rows, *map(out.at, node.inputs[stop:])]
        outputs = [*carried, *map(at_step, stacked, body.outputs[start:])]
        out.run_nested(body, inputs, outputs, writable=[*carried, *rows])
    _bind_results(out, node, [*carried, *stacked])


def _carried_buffers(out: Emitter, loop: Node) -> list[Pointer]:
    """Return a buffer for each carried value that holds its initial value, and may be written."""
    initial = loop.inputs[: loop.attrs.carried]
    return [out.at(x) if out.is_last_read(x, loop) else out.copy_of(x) for x in initial]


def _bind_results(out: Emitter, node: Node, addresses: list[Pointer]) -> None:
    for y, address in zip(node.outputs, addresses, strict=True):
        out.bind(y, address)
