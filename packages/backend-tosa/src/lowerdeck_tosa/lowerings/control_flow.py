"""Branches and loops, as the operators of TOSA's extension for control flow."""

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Graph, Node, Value, ops
from lowerdeck.passes import fits
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter


@support_rule
def within_level(node: Node) -> str | None:
    """There are at most 64 operands and results, and at most 6 levels of branches and loops."""
    if (count := max(len(node.inputs), len(node.outputs))) > schema.MAX_TENSOR_LIST:
        return f"there are {count}"
    return f"there are {_depth(node)} levels" if _depth(node) > schema.MAX_NESTING else None


def _depth(node: Node) -> int:
    inner = (_depth(each) for graph in node.subgraphs for each in graph)
    return 1 + max(inner, default=0) if node.subgraphs else 0


@support_rule
def integers_fit(node: Node) -> str | None:
    """Computed int64 operands and results are proved to fit in int32, in which blocks pass them."""
    computed = (x for x in (*node.inputs, *node.outputs) if x.producer and not x.quant)
    are_safe = all(fits(x, torch.int32) for x in computed if x.dtype == torch.int64)
    return None if are_safe else "one may not"


@lowering(
    ops.cond, rules=[within_level, integers_fit], exempt_from=[rules.not_quantized], note="COND_IF."
)
def cond(out: GraphEmitter, node: Node) -> None:
    branches = {name: out.block(getattr(node.attrs, name)) for name in ("if_true", "if_false")}
    results = out.run_blocks("COND_IF", node.inputs, node.outputs, **branches)
    for y, tensor in zip(node.outputs, results, strict=True):
        out.bind(y, tensor)


@lowering(
    ops.while_loop, rules=[within_level], exempt_from=[rules.not_quantized], note="WHILE_LOOP."
)
def while_loop(out: GraphEmitter, node: Node) -> None:
    """Emit a WHILE_LOOP, which carries all of its operands, the invariant ones too."""
    condition = Graph(Value(x.type) for x in node.inputs)
    condition.set_results(condition.inputs[:1])
    body = out.block(node.attrs.body, passes_on=len(node.inputs) - node.attrs.carried)
    results = out.run_blocks(
        "WHILE_LOOP", node.inputs, node.inputs, condition=out.block(condition), body=body
    )
    for y, tensor in zip(node.outputs, results, strict=False):
        out.bind(y, tensor)
