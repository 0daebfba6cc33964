"""Lowerings of elementwise operators. One that has no parameter is a row in a table."""

import math

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, Precision, dtype_name, ops
from lowerdeck.passes import is_rounded, must_be_exact, uniform, value_range
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter, Operand, Tensor, element_bytes
from lowerdeck_tosa.schema import Type

FUNCTIONS = {
    ops.ceil: "CEIL",
    ops.cos: "COS",
    ops.erf: "ERF",
    ops.exp: "EXP",
    ops.floor: "FLOOR",
    ops.log: "LOG",
    ops.rsqrt: "RSQRT",
    ops.sigmoid: "SIGMOID",
    ops.sin: "SIN",
    ops.tanh: "TANH",
}
ARITHMETIC = {ops.abs: "ABS", ops.add: "ADD", ops.sub: "SUB", ops.equal: "EQUAL"}
EXTREMES = {ops.maximum: "MAXIMUM", ops.minimum: "MINIMUM"}
SWAPPED_COMPARISONS = {ops.less: "GREATER", ops.less_equal: "GREATER_EQUAL"}
LOGIC = {
    ops.logical_and: "LOGICAL_AND",
    ops.logical_not: "LOGICAL_NOT",
    ops.logical_or: "LOGICAL_OR",
    ops.not_equal: "LOGICAL_XOR",
}


@lowering(*FUNCTIONS, rules=[rules.floats])
def function(out: GraphEmitter, node: Node) -> None:
    out.result(node, FUNCTIONS[node.op], *node.inputs)


@lowering(*ARITHMETIC, rules=[rules.floats_or_int32])
def arithmetic(out: GraphEmitter, node: Node) -> None:
    out.result(node, ARITHMETIC[node.op], *node.inputs)


@lowering(*EXTREMES, rules=[rules.floats_or_int32])
def extreme(out: GraphEmitter, node: Node) -> None:
    out.result(node, EXTREMES[node.op], *node.inputs)


@lowering(*SWAPPED_COMPARISONS, rules=[rules.floats_or_int32])
def swapped_comparison(out: GraphEmitter, node: Node) -> None:
    out.result(node, SWAPPED_COMPARISONS[node.op], *reversed(node.inputs))


@lowering(*LOGIC, rules=[rules.booleans])
def logic(out: GraphEmitter, node: Node) -> None:
    out.result(node, LOGIC[node.op], *node.inputs)


@lowering(ops.where)
def where(out: GraphEmitter, node: Node) -> None:
    out.result(node, "SELECT", *node.inputs)


@lowering(ops.neg, rules=[rules.floats_or_int32])
def neg(out: GraphEmitter, node: Node) -> None:
    zero = out.scalar(0, schema.TYPES[node.output.dtype])
    out.result(node, "NEGATE", *node.inputs, zero, zero)


@lowering(ops.mul, rules=[rules.floats_or_int32])
def mul(out: GraphEmitter, node: Node) -> None:
    out.result(node, "MUL", *node.inputs, out.scalar(0, Type.INT8))


@support_rule
def reciprocal_suffices(node: Node) -> str | None:
    """Multiplying by the reciprocal is exact enough: the dividend is 1, the divisor is a power of
    two, or the quotient is not a mean and is neither rounded nor returned.

    In other cases the last bit matters, and a product with the reciprocal may get it wrong.
    """
    dividend, divisor = map(uniform, node.inputs)
    if dividend == 1 or (divisor and abs(math.frexp(divisor)[0]) == 0.5):
        return None
    total = node.inputs[0]
    while moved := total.made_by(ops.reshape, ops.transpose):
        total = moved.inputs[0]
    if total.made_by(ops.sum, ops.conv) or Precision.AVERAGE in node.precision:
        return "it is a mean"
    # An intermediate quotient, such as a softmax's, is inexact in any case.
    last_bit_counts = is_rounded if Precision.INTERMEDIATE in node.precision else must_be_exact
    return "it is rounded or returned" if last_bit_counts(node.output) else None


@lowering(ops.div, rules=[rules.floats, reciprocal_suffices])
def div(out: GraphEmitter, node: Node) -> None:
    """Multiply by the reciprocal, in float32, since a float16's reciprocal can overflow."""
    (x, divisor), shape = node.inputs, node.output.type.max_shape

    def as_type(operand: Operand, type: Type) -> Tensor:
        tensor = out.tensor(operand)
        return tensor if tensor.type is type else out.operator("CAST", [tensor], tensor.shape, type)

    if divisor.data is None:
        result = out.operator("RECIPROCAL", [as_type(divisor, Type.FP32)], divisor.type.max_shape)
    else:
        result = out.constant(1 / divisor.data.float(), Type.FP32)
    if uniform(x) != 1 or divisor.shape != shape:
        operands = as_type(x, Type.FP32), result, out.scalar(0, Type.INT8)
        result = out.operator("MUL", operands, shape)
    out.bind(node.output, as_type(result, schema.TYPES[node.output.dtype]))


@lowering(ops.floor_div, ops.remainder, rules=[rules.data_is(*rules.INT32_AND_INT64)])
def floor_div_or_remainder(out: GraphEmitter, node: Node) -> None:
    """Lower through INTDIV, which rounds to zero.

    Its quotient is one too high where the remainder and the divisor differ in sign.
    """
    (x, divisor), shape = node.inputs, node.output.type.max_shape

    def step(name: str, *operands: Operand, type: Type = Type.INT32) -> Tensor:
        return out.operator(name, operands, shape, type)

    zero, one = (out.scalar(number, Type.INT32, len(shape)) for number in (0, 1))
    quotient = step("INTDIV", x, divisor)
    remainder = step("SUB", x, step("MUL", quotient, divisor, out.scalar(0, Type.INT8)))
    is_too_high = step("GREATER", zero, remainder, type=Type.BOOL)
    if value_range(divisor)[0] < 0:
        is_negative = out.operator("GREATER", [zero, divisor], divisor.type.max_shape, Type.BOOL)
        is_whole = step("EQUAL", remainder, zero, type=Type.BOOL)
        signs_differ = step("LOGICAL_XOR", is_too_high, is_negative, type=Type.BOOL)
        is_partial = step("LOGICAL_NOT", is_whole, type=Type.BOOL)
        is_too_high = step("LOGICAL_AND", signs_differ, is_partial, type=Type.BOOL)
    if node.op is ops.remainder:
        out.result(node, "ADD", remainder, step("SELECT", is_too_high, divisor, zero))
    else:
        out.result(node, "SUB", quotient, step("SELECT", is_too_high, one, zero))


@lowering(ops.clamp, rules=[rules.floats_or_int8_int16])
def clamp(out: GraphEmitter, node: Node) -> None:
    dtype = node.output.dtype
    least, most = (
        (-math.inf, math.inf)
        if dtype.is_floating_point
        else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    limits = [
        default if limit is None else min(max(limit, least), most)
        for limit, default in ((node.attrs.low, least), (node.attrs.high, most))
    ]
    low, high = (
        element_bytes(torch.tensor(limit, dtype=torch.float64), schema.TYPES[dtype])
        for limit in limits
    )
    out.result(node, "CLAMP", *node.inputs, low=low, high=high)


@support_rule
def cast_is_direct(node: Node) -> str | None:
    """Floats convert only to floats or int32, uint8 only to int16, and booleans not to floats."""
    source, result = node.inputs[0].dtype, node.output.dtype
    if source.is_floating_point:
        is_direct = result in (*rules.FLOATS, *rules.INT32_AND_INT64)
    elif source == torch.uint8:
        is_direct = result == torch.int16
    else:
        is_direct = source != torch.bool or not result.is_floating_point
    return None if is_direct else f"it converts {dtype_name(source)} to {dtype_name(result)}"


@lowering(ops.cast, rules=[cast_is_direct])
def cast(out: GraphEmitter, node: Node) -> None:
    x, source = out.tensor(node.inputs[0]), node.inputs[0].dtype
    if x.type == schema.TYPES[node.output.dtype]:
        out.bind(node.output, x)
    elif source == torch.uint8:
        out.bind(node.output, out.converted(x, Type.INT16, is_unsigned=True))
    elif source.is_floating_point and not node.output.dtype.is_floating_point:
        # CAST rounds to the nearest integer, where PyTorch rounds to zero.
        zero = out.scalar(0, x.type, len(x.shape))
        is_positive = out.operator("GREATER", [x, zero], x.shape, Type.BOOL)
        sides = [out.operator(name, [x], x.shape) for name in ("FLOOR", "CEIL")]
        out.result(node, "CAST", out.operator("SELECT", [is_positive, *sides], x.shape, x.type))
    else:
        out.result(node, "CAST", x)
