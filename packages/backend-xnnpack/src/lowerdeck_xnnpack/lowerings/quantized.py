"""Lowerings of quantized operators. Most emit the same nodes as in float, under other rules."""

from dataclasses import replace

import torch

from lowerdeck.backend import Lowering, SupportRule, lowering, quantized_sum_is_static, support_rule
from lowerdeck.ir import Node, Op, Value, ops
from lowerdeck_xnnpack.accumulators import may_overflow
from lowerdeck_xnnpack.emitter import GraphEmitter
from lowerdeck_xnnpack.lowerings import elementwise, layers, movement, spatial
from lowerdeck_xnnpack.rules import float32, float32_or_int32

_LARGEST_RATIO = 256
_LARGEST_BIAS_TO_NORM = 16
_LEAST_RATIOS = {ops.add: 2**-10, ops.sub: 2**-10, ops.mul: 2**-16, ops.mean: 2**-8}


def _has_fixed_scale(value: Value, *dtypes: torch.dtype) -> bool:
    quant = value.quant
    return bool(quant and quant.is_per_tensor and quant.dtype in dtypes and not quant.bits)


def _scale(value: Value) -> float:
    return float(value.quant.scales.max()) if value.quant else 1.0


@support_rule
def all_int8(node: Node) -> str | None:
    """Tensors are quantized to int8, with one scale each."""
    others = (x for x in (*node.inputs, *node.outputs) if not _has_fixed_scale(x, torch.int8))
    return next((f"one is {x.type}" for x in others), None)


@support_rule
def one_scale(node: Node) -> str | None:
    """Operands and result have the same scale."""
    return None if all(x.quant == node.output.quant for x in node.inputs) else "they differ"


@support_rule
def comparable_scales(node: Node) -> str | None:
    """Each operand's scale, or for `mul` their product, is under 256 times the result's, and over
    2^-10 times it (2^-16 for `mul`, 2^-8 for `mean`).
    """
    scales = list(map(_scale, node.inputs))
    for scale in [scales[0] * scales[1]] if node.op is ops.mul else scales:
        ratio = scale / _scale(node.output)
        if not _LEAST_RATIOS[node.op] * 1.001 < ratio < _LARGEST_RATIO * 0.999:
            return f"the ratio is {ratio:.3g}"
    return None


def _layer_kind(node: Node) -> str | None:
    """Return how a layer is quantized: `static`, `dynamic`, `weights` or `fp16`, or else None."""
    x, weight, bias = node.inputs
    quant, y = weight.quant, node.output
    if quant is None:
        return None
    if quant.dtype == torch.float16:
        return "fp16" if x.dtype == bias.dtype == y.dtype == torch.float32 else None
    if quant.dtype != torch.int8 or quant.axis != 0 or quant.zero_point:
        return None
    if x.quant and x.quant.is_dynamic and bias.dtype == y.dtype == torch.float32:
        return "dynamic"
    if node.op is ops.linear and x.dtype == bias.dtype == y.dtype == torch.float32:
        return "weights" if quant.width == 8 and not quant.block else None
    is_int8 = (
        _has_fixed_scale(x, torch.int8) and _has_fixed_scale(y, torch.int8) and quant.width == 8
    )
    return "static" if is_int8 and bias.dtype == torch.int32 else None


@support_rule
def quantized_layer(node: Node) -> str | None:
    """The layer has int8 data and weights, or a dynamic int8 input and integer weights, or fp16
    weights. A linear layer may also have float data and int8 weights.
    """
    x, weight, _ = node.inputs
    return None if _layer_kind(node) else f"it has {x.type} and {weight.type}"


@support_rule
def sums_can_be_rescaled(node: Node) -> str | None:
    """With int8 data, the input's scale times the weights' is under 256 times the result's."""
    if _layer_kind(node) != "static":
        return None
    ratio = _scale(node.inputs[0]) * _scale(node.inputs[1]) / _scale(node.output)
    return None if ratio < _LARGEST_RATIO * 0.999 else f"it is {ratio:.3g} times that"


@support_rule
def products_fit_int32(node: Node) -> str | None:
    """With 8-bit weights, no input can overflow the 32-bit sums. A long linear layer is split."""
    weight = node.inputs[1]
    if (
        _layer_kind(node) not in ("static", "dynamic")
        or not weight.quant
        or weight.quant.width != 8
    ):
        return None
    terms = weight.type.max_elements // max(weight.type.max_shape[0], 1)
    return f"each has {terms:,} terms" if may_overflow(weight) else None


@support_rule
def dynamic_only_if_dense(node: Node) -> str | None:
    """With a dynamic int8 input, the convolution has one group and 8-bit weights."""
    if _layer_kind(node) != "dynamic":
        return None
    weight = node.inputs[1]
    if weight.quant and weight.quant.width != 8:
        return f"its weights have {weight.quant.width} bits"
    return None if node.attrs.groups == 1 else f"it has {node.attrs.groups} groups"


@support_rule
def bias_survives_float16(node: Node) -> str | None:
    """With fp16 weights, the bias is at most 16 times the largest filter norm.

    The bias is stored in fp16 too, and the rounding error of a larger one would swamp the sum.
    """
    weight, bias = (value.data for value in node.inputs[1:])
    if _layer_kind(node) != "fp16" or weight is None or bias is None:
        return None
    norm, largest = float(weight.half().float().flatten(1).norm(dim=1).max()), bias.abs().max()
    fits = largest <= min(_LARGEST_BIAS_TO_NORM * norm, torch.finfo(torch.float16).max)
    return None if fits else f"it is {largest:.3g}, and that norm {norm:.3g}"


@support_rule
def sum_fits_int32(node: Node) -> str | None:
    """The mean has fewer than 2^23 terms, so that their sum fits in 32 bits."""
    terms = node.inputs[0].type.max_elements // node.output.type.max_elements
    return None if terms < 1 << 23 else f"it has {terms:,}"


def _quantized_variant(
    float_lowering: Lowering, *rules: SupportRule, only: tuple[Op, ...] = ()
) -> Lowering:
    kept = [rule for rule in float_lowering.rules if rule is not float32_or_int32]
    return Lowering(only or float_lowering.ops, float_lowering.emit, [*rules, *kept], [float32])


def _emit_linear(out: GraphEmitter, node: Node) -> None:
    """Lower a quantized linear layer. With float data and int8 weights, the bias is added after it,
    since that kernel multiplies the bias by the weights' scales too.
    """
    bias = node.inputs[2].data
    if _layer_kind(node) != "weights" or bias is None or not bias.any():
        layers.linear.emit(out, node)
        return
    parameters = out.parameters(node, node.inputs[1], "linear", torch.zeros_like(bias))
    out.node(
        "fully_connected", None, **parameters, output=(sums := out.temporary(node.output.type))
    )
    kind = elementwise.CLAMPING_BINARY[ops.add]
    out.node_with_clamp(kind, node.output, left=sums, right=out.id(node.inputs[2]))


linear = replace(
    _quantized_variant(layers.linear, quantized_layer, sums_can_be_rescaled, products_fit_int32),
    emit=_emit_linear,
)
_CONVOLUTION_RULES = (
    quantized_layer,
    sums_can_be_rescaled,
    products_fit_int32,
    dynamic_only_if_dense,
    bias_survives_float16,
)
conv = _quantized_variant(spatial.conv, *_CONVOLUTION_RULES)
conv_transpose = _quantized_variant(spatial.conv_transpose, *_CONVOLUTION_RULES)
arithmetic = _quantized_variant(
    elementwise.clamping_binary, all_int8, comparable_scales, only=(ops.add, ops.sub, ops.mul)
)
mean = _quantized_variant(
    spatial.mean, all_int8, comparable_scales, sum_fits_int32, quantized_sum_is_static
)
activation = _quantized_variant(
    elementwise.unary, all_int8, only=(ops.hardswish, ops.sigmoid, ops.tanh)
)
gelu = _quantized_variant(elementwise.gelu, all_int8)
elu = _quantized_variant(elementwise.elu, all_int8)
clamp = _quantized_variant(elementwise.clamp, all_int8, one_scale)
max_pool = _quantized_variant(spatial.pool, all_int8, one_scale, only=(ops.max_pool,))
reshape = _quantized_variant(movement.reshape, all_int8, one_scale)
transpose = _quantized_variant(movement.transpose, all_int8, one_scale)
slice_ = _quantized_variant(movement.slice_, all_int8, one_scale)
pad = _quantized_variant(movement.pad, all_int8, one_scale)
concat = _quantized_variant(movement.concat, all_int8, one_scale)


@support_rule
def convertible(node: Node) -> str | None:
    """The input and the result are each float32, fp16, dynamic int8, or int8 or uint8 with one
    scale.
    """
    for value in (node.inputs[0], node.output):
        is_float = value.dtype == torch.float32 or (value.quant and value.dtype == torch.float16)
        is_dynamic = value is node.output and value.quant and value.quant.is_dynamic
        if not (is_float or is_dynamic or _has_fixed_scale(value, torch.int8, torch.uint8)):
            return f"one is {value.type}"
    return None


@lowering(ops.quantize, ops.dequantize, rules=[convertible], exempt_from=[float32])
def convert(out: GraphEmitter, node: Node) -> None:
    """Lower a conversion. Between two scales it goes through float, since the direct kernel rounds
    their ratio.
    """
    if node.output.quant and node.output.quant.is_dynamic:
        # Each layer that reads the value converts it in the way that it needs.
        return
    (x,), source = node.inputs, out.id(node.inputs[0])
    if x.quant and node.output.quant:
        out.node("convert", input=source, output=(source := out.temporary(x.type.real)))
    out.node("convert", input=source, output=out.id(node.output))
