"""Lowerings of integer arithmetic, and of conversions between floats and quantized tensors."""

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter
from lowerdeck_tosa.lowerings import layers
from lowerdeck_tosa.schema import Type

PLAIN = {ops.leading_zeros: "CLZ", ops.shift_left: "LOGICAL_LEFT_SHIFT", ops.table: "TABLE"}

_FLOAT_LOWERINGS_AND_RULES = {
    ops.integer_conv: (layers.conv, layers.CONV_RULES),
    ops.integer_conv_transpose: (layers.conv_transpose, layers.TRANSPOSED_RULES),
    ops.integer_avg_pool: (layers.avg_pool, layers.POOL_RULES),
    ops.integer_matmul: (layers.matmul, [layers.one_batch_axis]),
    ops.integer_resize: (layers.resize_bilinear, [layers.resize_fits]),
}
LAYERS = [
    lowering(op, rules=limits, exempt_from=[rules.constants_fit_int32])(on_floats.emit)
    for op, (on_floats, limits) in _FLOAT_LOWERINGS_AND_RULES.items()
]
"""The integer layers, which are the same TOSA operators as on floats. With int16 data, the bias has
48 bits.
"""


@lowering(*PLAIN)
def plain(out: GraphEmitter, node: Node) -> None:
    out.result(node, PLAIN[node.op], *node.inputs)


@lowering(ops.shift_right)
def shift_right(out: GraphEmitter, node: Node) -> None:
    out.result(node, "ARITHMETIC_RIGHT_SHIFT", *node.inputs, rounds=True)


@lowering(ops.mul_shift)
def mul_shift(out: GraphEmitter, node: Node) -> None:
    out.result(node, "MUL", *node.inputs, out.scalar(node.attrs.shift, Type.INT8))


@lowering(ops.rescale)
def rescale(out: GraphEmitter, node: Node) -> None:
    (x, multipliers, shifts), result = node.inputs, node.output
    out.result(
        node,
        "RESCALE",
        x,
        multipliers,
        shifts,
        out.scalar(node.attrs.input_zero_point, out.tensor(x).type),
        out.scalar(node.attrs.output_zero_point, schema.TYPES[result.dtype]),
        is_32_bit=multipliers.dtype == torch.int32,
        rounding=schema.SINGLE_ROUND,
        per_channel=multipliers.shape != (1,),
        input_unsigned=x.dtype == torch.uint8,
        output_unsigned=result.dtype == torch.uint8,
    )


@lowering(ops.high_word, exempt_from=[rules.rank_fits])
def high_word(out: GraphEmitter, node: Node) -> None:
    out.bind(node.output, out.high_word(node.inputs[0]))


@lowering(ops.join_words, exempt_from=[rules.rank_fits, rules.constants_fit_int32])
def join_words(out: GraphEmitter, node: Node) -> None:
    out.bind_words(node.output, *node.inputs)


@lowering(ops.reinterpret, exempt_from=[rules.not_quantized, rules.rank_fits])
def reinterpret(out: GraphEmitter, node: Node) -> None:
    out.bind(node.output, node.inputs[0])


@support_rule
def converts_floats(node: Node) -> str | None:
    """The conversion is between float32 and int8 or int16 with one scale for the whole tensor."""
    quants = [x.quant for x in (*node.inputs, node.output) if x.quant]
    fits = len(quants) == 1 and quants[0].is_per_tensor and quants[0].dtype in ops.SUM_TYPES
    return None if fits else f"it converts {node.inputs[0].type} to {node.output.type}"


@lowering(ops.quantize, rules=[converts_floats], exempt_from=[rules.not_quantized])
def quantize(out: GraphEmitter, node: Node) -> None:
    (x,), quant, shape = node.inputs, node.attrs.to, node.output.type.max_shape
    factor, offset = (
        out.scalar(number, Type.FP32, x.rank) for number in (1 / quant.scale, quant.zero_point)
    )
    steps = out.operator("MUL", [x, factor, out.scalar(0, Type.INT8)], shape)
    out.result(node, "CAST", out.operator("ADD", [steps, offset], shape))


@lowering(ops.dequantize, rules=[converts_floats], exempt_from=[rules.not_quantized])
def dequantize(out: GraphEmitter, node: Node) -> None:
    (x,), shape = node.inputs, node.output.type.max_shape
    assert x.quant
    factor, offset = (
        out.scalar(number, Type.FP32, x.rank) for number in (x.quant.scale, x.quant.zero_point)
    )
    steps = out.operator("SUB", [out.operator("CAST", [x], shape, Type.FP32), offset], shape)
    out.result(node, "MUL", steps, factor, out.scalar(0, Type.INT8))
