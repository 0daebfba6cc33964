"""Casts, conversions of quantized tensors, and run-time checks."""

import torch

from lowerdeck.backend import SupportRule, support_rule
from lowerdeck.ir import Node, Quantization, Value, dims, ops
from lowerdeck.passes import largest_magnitude
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.arithmetic import may_exceed_stored_type, require_int32
from lowerdeck.tflite.lowerings.table import (
    NO_OPERANDS,
    PLAIN,
    REAL_16,
    Data,
    builtin,
    kind_of,
)
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.rules import RANK_FITS

_QUANTIZED = Data.QUANTIZED_UINT8 | Data.QUANTIZED_INT8 | Data.QUANTIZED_INT16
_LARGEST_GAIN = 2**13
"""A requantization shifts 17-bit differences left within 32 bits."""
_HUGE = 1e6
_SEARCH_DEPTH = 6
_MODERATING = (ops.linear, ops.conv, ops.conv_transpose, ops.softmax, ops.sigmoid, ops.tanh)
_UINT8_AS_INT8 = Quantization(torch.uint8).shifted_to(torch.int8)


def _result_is(allowed: Data, listed: str) -> SupportRule:
    def check(node: Node) -> str | None:
        is_plain = not node.output.quant and kind_of(node.output) & allowed
        return None if is_plain else f"it is {node.output.type}"

    return SupportRule(f"The result is {listed}.", check)


@builtin(
    ops.cast,
    litert=PLAIN | Data.FLOAT16,
    micro=PLAIN,
    litert_rules=[_result_is(PLAIN | Data.FLOAT16, "an integer, a boolean, float16 or float32")],
    micro_rules=[_result_is(PLAIN, "an integer, a boolean or float32")],
    exempt_from=[RANK_FITS],
)
def cast(out: Emitter, node: Node) -> None:
    x, dtype = out.tensor(node.inputs[0]), node.output.dtype
    if not out.runtime.is_micro:
        if x.type.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            # PyTorch wraps such a number, where the kernel would saturate it.
            x = out.cast(x, torch.int32)
        out.bind(node.output, out.cast(x, dtype))
        return
    if x.type.dtype == torch.uint8:
        x = out.convert(x, None)
    elif x.type.dtype == torch.float32 and may_exceed_stored_type(out, node):
        require_int32(out, node, out.reshape(x, [x.type.max_elements]))
    if dtype in (torch.bool, torch.uint8):
        flat = x if x.type.rank <= 4 else out.reshape(x, [x.type.max_elements])
        narrow = _to_bool(out, flat) if dtype == torch.bool else _to_uint8(out, flat)
        out.bind(node.output, out.reshape(narrow, x.type.shape))
    else:
        out.bind(node.output, out.cast(x, dtype))


def _to_bool(out: Emitter, x: Tensor) -> Tensor:
    return out.elementwise(
        "NOT_EQUAL", x if x.type.dtype == torch.float32 else out.cast(x, torch.int32), 0
    )


def _to_uint8(out: Emitter, x: Tensor) -> Tensor:
    """Wrap numbers to uint8, which only a conversion from int8 can produce on Micro."""
    shifted = out.elementwise("ADD", out.cast(x, torch.int32), _UINT8_AS_INT8.zero_point)
    signed = out.apply("CAST", [shifted], x.type.quantized(_UINT8_AS_INT8))
    return out.convert(signed, Quantization(torch.uint8))


@support_rule
def converts_known_types(node: Node) -> str | None:
    """The tensors are float32, or are quantized to 8 or 16 bits with one scale."""
    unknown = (x for x in (*node.inputs, node.output) if not kind_of(x) & (REAL_16 | _QUANTIZED))
    return next((f"one is {x.type}" for x in unknown), None)


@builtin(
    ops.quantize,
    ops.dequantize,
    litert=REAL_16,
    micro=REAL_16,
    data=NO_OPERANDS,
    rules=[converts_known_types],
    exempt_from=[RANK_FITS],
)
def convert(out: Emitter, node: Node) -> None:
    x, quant = out.tensor(node.inputs[0]), node.output.quant
    if not quant:
        out.emit("DEQUANTIZE", node)
        return
    if x.type.quant and x.type.quant.scale > _LARGEST_GAIN * quant.scale:
        x = _saturated(out, out.convert(x, None), quant)
    elif _may_be_huge(node.inputs[0]):
        x = _saturated(out, x, quant)
    # Micro converts uint8 only from and to int8.
    for each in (x.type.quant, quant) if out.runtime.is_micro else ():
        if each and each.dtype == torch.uint8 and x.type.dtype != torch.int8:
            x = out.convert(x, each.shifted_to(torch.int8))
    out.bind(node.output, out.convert(x, quant))


def _may_be_huge(x: Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Return whether the model itself may put an infinity or a mask's fill value in a tensor."""
    if x.quant or x.dtype != torch.float32:
        return False
    if x.is_constant:
        return largest_magnitude(x) > _HUGE
    if not (node := x.producer) or node.op in _MODERATING or not depth:
        return False
    if node.op in (ops.log, ops.exp, ops.pow) or (
        node.op is ops.pad and abs(node.attrs.value) > _HUGE
    ):
        return True
    if node.op is ops.div and not node.inputs[1].is_constant:
        return True
    return any(_may_be_huge(each, depth - 1) for each in node.inputs)


def _saturated(out: Emitter, x: Tensor, quant: Quantization) -> Tensor:
    """Clamp floats to a quantization's range, since the kernel wraps those beyond int32."""
    low, high = ((limit - quant.zero_point) * quant.scale for limit in quant.limits)
    flat = x if x.type.rank <= 4 else out.reshape(x, [dims.product(x.type.shape)])
    clamped = out.elementwise("MINIMUM", out.elementwise("MAXIMUM", flat, low), high)
    return out.reshape(clamped, x.type.shape)


@support_rule
def is_dynamic_or_half(node: Node) -> str | None:
    """The tensor is quantized at run time for a layer, or is widened from float16."""
    quant = node.output.quant
    is_half = node.op is ops.dequantize and node.inputs[0].dtype == torch.float16
    return None if is_half or (quant and quant.is_dynamic) else "it has a fixed scale"


@builtin(
    ops.quantize,
    ops.dequantize,
    litert=REAL_16,
    data=NO_OPERANDS,
    rules=[is_dynamic_or_half],
    exempt_from=[RANK_FITS],
)
def convert_without_scale(out: Emitter, node: Node) -> None:
    x = out.tensor(node.inputs[0])
    if node.op is ops.quantize:
        out.bind(node.output, out.convert(x, None))
    else:
        out.emit("CAST", node)


@builtin(ops.reinterpret, litert=PLAIN, micro=PLAIN, data=NO_OPERANDS, exempt_from=[RANK_FITS])
def reinterpret(out: Emitter, node: Node) -> None:
    out.bind(node.output, out.copy(out.tensor(node.inputs[0]), node.output.type))


@builtin(
    ops.check,
    litert=Data.BOOL,
    micro=Data.BOOL,
    note="A failed check looks up a row that a table lacks, which fails the call.",
)
def check(out: Emitter, node: Node) -> None:
    out.require(node.attrs.message, out.tensor(node.inputs[0]))
