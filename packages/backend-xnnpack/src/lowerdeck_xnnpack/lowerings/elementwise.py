"""Lowerings of elementwise operators. One that has no parameter is a row in a table."""

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck.passes import may_hold_nan
from lowerdeck_xnnpack.emitter import GraphEmitter, as_float32, clamp_limits
from lowerdeck_xnnpack.lowerings.chaining import GraphTensor
from lowerdeck_xnnpack.lowerings.subnormals import no_subnormal_constant
from lowerdeck_xnnpack.operators import fill_or_negate, nan_indicator
from lowerdeck_xnnpack.rules import float32, float32_or_int32

UNARY = {
    ops.abs: "abs",
    ops.ceil: "ceiling",
    ops.cos: "cos",
    ops.floor: "floor",
    ops.hardswish: "hardswish",
    ops.neg: "negate",
    ops.sigmoid: "sigmoid",
    ops.sin: "sin",
    ops.tanh: "tanh",
}
CLAMPING_BINARY = {ops.add: "add", ops.sub: "subtract", ops.mul: "multiply", ops.div: "divide"}


def _unary(out: GraphEmitter, node: Node, kind: str, **fields: float) -> None:
    out.node(kind, None, **fields, input=out.id(node.inputs[0]), output=out.id(node.output))


@lowering(*UNARY)
def unary(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, UNARY[node.op])


def _binary(out: GraphEmitter, node: Node, kind: str) -> None:
    left, right = map(out.id, node.inputs)
    out.node(kind, left=left, right=right, output=out.id(node.output))


@lowering(ops.prelu, fill_or_negate)
def prelu(out: GraphEmitter, node: Node) -> None:
    _binary(out, node, "prelu")


@lowering(ops.minimum, ops.maximum)
def extreme(out: GraphEmitter, node: Node) -> None:
    """Lower a minimum or maximum, adding back NaN: on x86 the node drops it from one operand."""
    nans = [GraphTensor.of(out, x).only_nan() for x in node.inputs if may_hold_nan(x)]
    if not nans:
        _binary(out, node, node.op.name)
        return
    left, right = (GraphTensor.of(out, x) for x in node.inputs)
    result = left.binary(node.op.name, right, node.output.type)
    if len(nans) > 1:
        result = result.binary("add", nans[0])
    result.finish("add", nans[-1], node.output)


@lowering(nan_indicator)
def nan_by_quantizing(out: GraphEmitter, node: Node) -> None:
    out.node(
        "copy", input=GraphTensor.of(out, node.inputs[0]).is_nan().id, output=out.id(node.output)
    )


@lowering(ops.sub, ops.div, rules=[no_subnormal_constant])
def clamping_binary(out: GraphEmitter, node: Node) -> None:
    left, right = map(out.id, node.inputs)
    out.node_with_clamp(CLAMPING_BINARY[node.op], node.output, left=left, right=right)


@lowering(ops.add, ops.mul, rules=[float32_or_int32, no_subnormal_constant], exempt_from=[float32])
def add_or_mul(out: GraphEmitter, node: Node) -> None:
    if (
        node.op is ops.mul
        and node.inputs[0] is node.inputs[1]
        and node.output.dtype == torch.float32
    ):
        _unary(out, node, "square")
    else:
        clamping_binary.emit(out, node)


@lowering(ops.clamp, rules=[no_subnormal_constant])
def clamp(out: GraphEmitter, node: Node) -> None:
    out.node("clamp", clamp_limits(node), input=out.id(node.inputs[0]), output=out.id(node.output))


@support_rule
def exact_gelu(node: Node) -> str | None:
    """The GELU is the exact one, not an approximation."""
    return (
        None
        if node.attrs.approximate == "none"
        else f"it is the {node.attrs.approximate} approximation"
    )


@lowering(ops.gelu, rules=[exact_gelu])
def gelu(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "gelu")


@lowering(ops.elu)
def elu(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "elu", parameter=as_float32(node.attrs.alpha))


@lowering(ops.leaky_relu)
def leaky_relu(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "leaky_relu", parameter=as_float32(node.attrs.slope))


@lowering(ops.exp)
def exp(out: GraphEmitter, node: Node) -> None:
    """Lower `exp`, adding back NaN, for which the node gives 0 on x86."""
    if may_hold_nan(node.inputs[0]):
        x = GraphTensor.of(out, node.inputs[0])
        x.unary("exp").finish("add", x.only_nan(), node.output)
    else:
        _unary(out, node, "exp")


@support_rule
def no_rounding(node: Node) -> str | None:
    """No float becomes an int32, since XNNPACK rounds where PyTorch truncates."""
    is_rounded = node.inputs[0].dtype == torch.float32 and node.output.dtype == torch.int32
    return "here one does" if is_rounded else None


@lowering(ops.cast, rules=[float32_or_int32, no_rounding], exempt_from=[float32])
def cast(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "convert")
