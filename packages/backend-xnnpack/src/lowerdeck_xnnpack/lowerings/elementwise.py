"""Elementwise nodes. One that needs no parameter is a row in a table."""

import math

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck.passes import value_range
from lowerdeck_xnnpack.encoder import GraphEmitter, as_float32, clamp_limits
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
BINARY = {ops.minimum: "minimum", ops.maximum: "maximum", ops.prelu: "prelu"}
CLAMPING_BINARY = {ops.add: "add", ops.sub: "subtract", ops.mul: "multiply", ops.div: "divide"}
_LARGEST_RADICAND = torch.finfo(torch.float32).max


def _unary(out: GraphEmitter, node: Node, kind: str, **fields: float) -> None:
    out.node(kind, None, **fields, input=out.id(node.inputs[0]), output=out.id(node.output))


@lowering(*UNARY)
def unary(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, UNARY[node.op])


@lowering(*BINARY)
def binary(out: GraphEmitter, node: Node) -> None:
    left, right = map(out.id, node.inputs)
    out.node(BINARY[node.op], left=left, right=right, output=out.id(node.output))


@lowering(ops.sub, ops.div)
def clamping_binary(out: GraphEmitter, node: Node) -> None:
    left, right = map(out.id, node.inputs)
    out.node_with_clamp(CLAMPING_BINARY[node.op], node.output, left=left, right=right)


@lowering(ops.add, ops.mul, rules=[float32_or_int32], exempt_from=[float32])
def add_or_mul(out: GraphEmitter, node: Node) -> None:
    if (
        node.op is ops.mul
        and node.inputs[0] is node.inputs[1]
        and node.output.dtype == torch.float32
    ):
        _unary(out, node, "square")
    else:
        clamping_binary.emit(out, node)


@lowering(ops.clamp)
def clamp(out: GraphEmitter, node: Node) -> None:
    out.node("clamp", clamp_limits(node), input=out.id(node.inputs[0]), output=out.id(node.output))


@support_rule
def exact_gelu(node: Node) -> str | None:
    """It is the exact GELU."""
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
    """On x86, exp(NaN) gives 0, and a maximum with NaN gives its second operand."""
    x, plain = out.id(node.inputs[0]), out.temporary(node.output.type)
    out.node("exp", input=x, output=plain)
    out.node("maximum", left=plain, right=x, output=out.id(node.output))


@lowering(ops.sqrt, ops.log)
def sqrt_or_log(out: GraphEmitter, node: Node) -> None:
    """Depending on the processor, infinity and NaN give anything.

    So the input is added again, scaled down until only those two leave a trace.
    """

    def step(kind: str, limits: tuple[float, float] | None = None, **operands: int) -> int:
        result = out.temporary(node.output.type)
        out.node(kind, limits, **operands, output=result)
        return result

    x, shrink = out.id(node.inputs[0]), out.constant(torch.tensor(2.0**-90))
    trace = step("multiply", left=x, right=shrink)
    if node.op is ops.sqrt:
        plain = step("square_root", input=step("clamp", (-math.inf, _LARGEST_RADICAND), input=x))
    else:
        plain, trace = step("log", input=x), step("multiply", left=trace, right=shrink)
    out.node("add", left=plain, right=trace, output=out.id(node.output))


@support_rule
def above_zero(node: Node) -> str | None:
    """The input is provably above zero, as after adding an epsilon (on x86, zero gives NaN)."""
    least = value_range(node.inputs[0])[0]
    return None if least >= torch.finfo(torch.float32).tiny else "it may be zero"


@lowering(ops.rsqrt, rules=[above_zero])
def rsqrt(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "reciprocal_square_root")


@support_rule
def no_rounding(node: Node) -> str | None:
    """No float becomes an int32, since XNNPACK rounds where PyTorch truncates."""
    is_rounded = node.inputs[0].dtype == torch.float32 and node.output.dtype == torch.int32
    return "here one does" if is_rounded else None


@lowering(ops.cast, rules=[float32_or_int32, no_rounding], exempt_from=[float32])
def cast(out: GraphEmitter, node: Node) -> None:
    _unary(out, node, "convert")
