"""Linear layers, matrix products and convolutions."""

import math
from dataclasses import replace

import torch

from lowerdeck.backend import (
    DataRule,
    SupportRule,
    constant_bias,
    constant_weights,
    support_rule,
    two_dimensional,
)
from lowerdeck.ir import Node, Value, ops, raw_bytes
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import NO_OPERANDS, REAL_8, REAL_16, Data, builtin, kind_of
from lowerdeck.tflite.lowerings.widths import as_int16, has_mixed_widths, widened
from lowerdeck.tflite.lowerings.windows import padded_input
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.schema import Padding

_MOST_INT8_PRODUCTS = 1 << 15
_LARGEST_GAIN = 127
_BLOCK_MULTIPLE = 32
_HALF = torch.finfo(torch.float16)
_FINE_HALF_SCALES = (2.0**-11, _HALF.max)
"""If the largest block scale lies in this range, float16 holds the others well enough."""


def _has_int8_weights(node: Node) -> bool:
    quant = node.inputs[1].quant
    is_plain = quant and quant.width == 8 and not quant.block and not quant.zero_point
    return bool(quant and is_plain and quant.dtype == torch.int8 and quant.axis in (None, 0))


def _is_float(node: Node) -> bool:
    return all(kind_of(x) is Data.FLOAT32 for x in (*node.inputs, node.output))


def _is_static(node: Node, kinds: Data) -> bool:
    x, _, bias = node.inputs
    is_quantized = x.quant and kind_of(x) & kinds and kind_of(node.output) & kinds
    bias_type = torch.int32 if x.dtype == torch.int8 else torch.int64
    is_alike = node.output.dtype == x.dtype and bias.dtype == bias_type
    return bool(is_quantized and is_alike and _has_int8_weights(node))


def _has_float_data_and_narrow_weights(node: Node) -> bool:
    x, weight, bias = node.inputs
    if not weight.quant or any(kind_of(y) is not Data.FLOAT32 for y in (bias, node.output)):
        return False
    if weight.dtype == torch.float16:
        return kind_of(x) is Data.FLOAT32
    if not (x.quant and x.quant.is_dynamic):
        return False
    if node.op is ops.linear:
        quant = weight.quant
        has_blocks = quant.bits == 4 and quant.block and quant.block % _BLOCK_MULTIPLE == 0
        return bool(has_blocks) or _has_int8_weights(node)
    return node.op is ops.conv and node.attrs.groups == 1 and _has_int8_weights(node)


def _types_are(requirement: str, is_micro: bool) -> SupportRule:
    def check(node: Node) -> str | None:
        if _is_float(node) or _is_static(node, REAL_16 if is_micro else REAL_8):
            return None
        if not is_micro and _has_float_data_and_narrow_weights(node):
            return None
        return f"the input is {node.inputs[0].type} and the weights are {node.inputs[1].type}"

    return DataRule(requirement, check)


_LITERT_TYPES = _types_are(
    "The layer is float32 or int8, or has float16 weights, or is an ungrouped one whose input is "
    "quantized at run time.",
    is_micro=False,
)
_MICRO_TYPES = _types_are(
    "The layer is float32, or has int8 weights and data of 8 or 16 bits.", is_micro=True
)


@support_rule
def sums_fit(node: Node) -> str | None:
    """An int8 result sums at most 32,768 products, and is scaled up by less than 128."""
    x, right = node.inputs[:2]
    if not (x.quant and right.quant):
        return None
    is_product = node.op is ops.matmul
    terms = x.type.max_shape[-1] if is_product else math.prod(right.type.max_shape[1:])
    if x.dtype == torch.int8 and terms > _MOST_INT8_PRODUCTS and not right.quant.block:
        return f"it sums {terms}"
    if not (result := node.output.quant):
        return None
    gain = x.quant.scale * float(right.quant.scales.max()) / result.scale
    return None if gain < _LARGEST_GAIN else f"it is scaled by {gain:.3g}"


_LAYER_RULES = [constant_weights, constant_bias, sums_fit]


def _weights(out: Emitter, weight: Value) -> Tensor:
    """Return a layer's weights as its kernel takes them. The runtime widens float16 ones once."""
    tensor = out.tensor(weight)
    return out.convert(tensor, None) if weight.dtype == torch.float16 else tensor


@builtin(
    ops.linear,
    litert=REAL_8,
    micro=REAL_16,
    data=NO_OPERANDS,
    litert_rules=[_LITERT_TYPES, *_LAYER_RULES],
    micro_rules=[_MICRO_TYPES, *_LAYER_RULES],
)
def linear(out: Emitter, node: Node) -> None:
    x, weight, bias = node.inputs
    # Unless the rank is kept, XNNPACK reshapes even a matrix, in a step of its own.
    keeps_rank = x.rank != 2 or not out.runtime.is_micro
    options = {"keep_rank": keeps_rank, "asymmetric_inputs": bool(x.quant and x.quant.is_dynamic)}
    if not (weight.quant and weight.quant.block):
        operands = [out.tensor(x), _weights(out, weight), out.tensor(bias)]
        out.emit_fused("FULLY_CONNECTED", node, operands, **options)
        return
    blocks, gain = _int4_blocks(out, weight)
    if gain == 1:
        out.emit("FULLY_CONNECTED", node, [out.tensor(x), blocks, out.tensor(bias)], **options)
        return
    assert bias.data is not None
    operands = [out.tensor(x), blocks, out.constant(bias.data * gain)]
    scaled = out.apply("FULLY_CONNECTED", operands, node.output.type, **options)
    out.bind(node.output, out.elementwise("MUL", scaled, 1 / gain))


def _int4_blocks(out: Emitter, weight: Value) -> tuple[Tensor, float]:
    """Return packed int4 weights, and the power of two that brings their scales into float16."""
    assert weight.quant
    assert weight.data is not None
    scales, (low, high) = weight.quant.scales.reshape(len(weight.data), -1), _FINE_HALF_SCALES
    largest = float(scales.max())
    gain = 1.0 if low <= largest <= high else 2.0 ** -math.ceil(math.log2(largest))
    halves = (scales * gain).clamp(min=_HALF.smallest_normal * _HALF.eps).half()
    nibbles = weight.data.reshape(-1, 2).view(torch.uint8)
    packed = raw_bytes((nibbles[:, 0] & 0xF) | (nibbles[:, 1] << 4))
    return Tensor(weight.type, weight.name, packed, block_scales=out.constant(halves)), gain


@builtin(ops.matmul, litert=REAL_8, micro=REAL_16, rules=[sums_fit])
def matmul(out: Emitter, node: Node) -> None:
    (left, right), type = out.operands(node), node.output.type
    if has_mixed_widths(node):
        assert type.quant
        (left, right), type = (
            (as_int16(out, x) for x in node.inputs),
            type.quantized(widened(type.quant)),
        )
    is_transposed = node.attrs.transpose_b
    if out.runtime.is_micro and not is_transposed:
        # The kernel would keep its own transposed copy in the arena for good.
        right, is_transposed = _transposed(out, right), True
    product = out.apply("BATCH_MATMUL", [left, right], type, transpose_right=is_transposed)
    out.bind(node.output, out.convert(product, node.output.quant))


def _transposed(out: Emitter, matrices: Tensor) -> Tensor:
    *batch, rows, columns = matrices.type.max_shape
    type = matrices.type.with_shape((*batch, columns, rows))
    if matrices.data is not None:
        elements = torch.frombuffer(bytearray(matrices.data), dtype=type.dtype)
        return out.constant(elements.reshape(*batch, rows, columns).mT, quant=type.quant)
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    return out.apply("TRANSPOSE", [matrices, out.constant(order)], type)


def _is_depthwise(node: Node) -> bool:
    return bool(node.attrs.groups > 1 and node.inputs[1].shape[-1] == 1)


@support_rule
def plain_or_depthwise(node: Node) -> str | None:
    """The convolution has one group, or is depthwise."""
    groups = node.attrs.groups
    return None if groups == 1 or _is_depthwise(node) else f"it has {groups} groups"


@builtin(
    ops.conv,
    litert=REAL_8,
    micro=REAL_16,
    data=NO_OPERANDS,
    rules=[two_dimensional],
    litert_rules=[_LITERT_TYPES, *_LAYER_RULES],
    micro_rules=[_MICRO_TYPES, *_LAYER_RULES, plain_or_depthwise],
)
def conv(out: Emitter, node: Node) -> None:
    (_, weight, bias), attrs = node.inputs, node.attrs
    x, options = padded_input(out, node, weight.type.max_shape[1:3], attrs.dilation)
    options |= {"dilation_h": attrs.dilation[0], "dilation_w": attrs.dilation[1]}
    if not _is_depthwise(node):
        out.emit_fused("CONV_2D", node, [x, _weights(out, weight), out.tensor(bias)], **options)
        return
    assert weight.data is not None
    quant = weight.quant
    quant = replace(quant, axis=3) if quant and quant.axis is not None else quant
    filters = _weights(out, Value.constant(weight.data.permute(3, 1, 2, 0), weight.name, quant))
    options["depth_multiplier"] = len(weight.data) // attrs.groups
    out.emit_fused("DEPTHWISE_CONV_2D", node, [x, filters, out.tensor(bias)], **options)


@support_rule
def plain_transposed_window(node: Node) -> str | None:
    """The convolution has one group and no dilation, and its output padding is under a stride."""
    attrs = node.attrs
    if attrs.groups != 1 or set(attrs.dilation) != {1}:
        return f"it has {attrs.groups} groups and the dilation {attrs.dilation}"
    axes = zip(attrs.padding, attrs.stride, strict=True)
    is_plain = all(before >= 0 and -after < stride for (before, after), stride in axes)
    return None if is_plain else f"its padding is {attrs.padding}"


@builtin(
    ops.conv_transpose,
    litert=REAL_8,
    micro=REAL_16,
    data=NO_OPERANDS,
    rules=[two_dimensional, plain_transposed_window],
    litert_rules=[_LITERT_TYPES, *_LAYER_RULES],
    micro_rules=[_MICRO_TYPES, *_LAYER_RULES],
)
def conv_transpose(out: Emitter, node: Node) -> None:
    (x, weight, bias), attrs, shape = node.inputs, node.attrs, node.output.shape
    axes = zip(weight.type.max_shape[1:3], attrs.stride, attrs.padding, strict=True)
    is_same = all(
        taps >= stride and before + after == taps - stride and before == (taps - stride) // 2
        for taps, stride, (before, after) in axes
    )
    crops = [(0, 0), *([(0, 0)] * 2 if is_same else attrs.padding), (0, 0)]
    whole = [
        size + before + max(after, 0) for size, (before, after) in zip(shape, crops, strict=True)
    ]
    result = out.apply(
        "TRANSPOSE_CONV",
        [out.sizes.vector(whole), _weights(out, weight), out.tensor(x), out.tensor(bias)],
        node.output.type.with_shape(whole),
        padding=Padding.SAME if is_same else Padding.VALID,
        stride_h=attrs.stride[0],
        stride_w=attrs.stride[1],
    )
    out.bind(node.output, out.slice(result, [before for before, _ in crops], shape))
