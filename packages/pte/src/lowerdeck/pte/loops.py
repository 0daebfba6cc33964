"""Runs a loop by calling one delegate for each step, so that its weights are packed only once."""

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck.pte.emitter import BodyEmitter


@support_rule
def static_shapes(node: Node) -> str | None:
    """Shapes are static, so that each step has a fixed place in memory."""
    dynamic = (x.type for x in node.inputs if not x.type.is_static)
    return next((f"one is {type.with_ranges()}" for type in dynamic), None)


@lowering(ops.scan, rules=[static_shapes])
def scan_by_repeated_calls(loop: BodyEmitter, node: Node) -> None:
    """Lower a `scan` to one call of its body's delegate for each step.

    Each call reads a slice of the input and writes a slice of the history, both in the arena.
    """
    out, body = loop.tensors, node.body
    assert body
    xs, *carried = map(out.slot, node.inputs)
    history, *finals = map(out.result, node.outputs)
    if not xs.buffer:
        xs = out.copy(xs, into=xs.type)
    spares = [out.result(final.type) for final in finals]
    steps = xs.type.max_shape[0]
    for done in range(steps):
        index = steps - 1 - done if node.attrs.reverse else done
        x, hidden = (
            out.view(whole, part.type, offset=index * part.type.max_bytes)
            for whole, part in ((xs, body.inputs[0]), (history, body.outputs[0]))
        )
        # The other carried values alternate between two buffers, and end in the final one.
        results = [hidden, *(finals if (steps - done) % 2 else spares)]
        loop.call_body([x, *carried, *results])
        carried = results
