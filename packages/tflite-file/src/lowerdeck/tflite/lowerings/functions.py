"""Functions of one tensor: activations, softmax and rounding."""

import math
from typing import Any

import torch

from lowerdeck.backend import rank_at_most, support_rule
from lowerdeck.ir import Node, Op, Precision, Quantization, TensorType, ops
from lowerdeck.passes import largest_magnitude, may_receive_infinity, must_be_exact, value_range
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import (
    FLOAT,
    INTEGERS,
    REAL_8,
    REAL_16,
    Builtin,
    Data,
    builtin,
)
from lowerdeck.tflite.lowerings.widths import as_int16, emit_in_int16, has_mixed_widths
from lowerdeck.tflite.rules import gain_below

_PROBABILITY = Quantization(torch.int8, 1 / 256, -128)
_FINE_PROBABILITY = Quantization(torch.int16, 1 / 65536, -32768)
_INT16_UNIT = Quantization(torch.int16, 1 / 32768)
_INT8_RESULTS = {
    ops.sigmoid: _PROBABILITY,
    ops.softmax: _PROBABILITY,
    ops.tanh: Quantization(torch.int8, 1 / 128),
}
_AXES_BEYOND_XNNPACK = 7
_LARGE_ANGLE = 256
_MOST_COARSENING = 2.5
"""A kernel's own scale is used only if it is at most this many times the calibrated one."""
_LONGEST_INT8_SOFTMAX = 511
"""The int8 kernel shifts by more than 31 bits if the sum of a row's exponentials is greater."""
_LONGEST_QUANTIZED_SOFTMAX = 4095


def kernel_scale(node: Node, calibrated: Quantization) -> Quantization:
    """Return the fixed scale of a sigmoid's, tanh's or softmax's kernel, unless it is too coarse.

    This is the `result_scale` of a policy. Any other result needs a conversion after the kernel.
    """
    if node.op not in _INT8_RESULTS:
        return calibrated
    if calibrated.dtype == torch.int16:
        return _INT16_UNIT
    fixed = _INT8_RESULTS[node.op]
    is_long = node.op is ops.softmax and node.output.type.max_shape[-1] > _LONGEST_INT8_SOFTMAX
    return calibrated if is_long or fixed.scale > _MOST_COARSENING * calibrated.scale else fixed


def _unary(op: Op, name: str, litert: Data = FLOAT, micro: Data = FLOAT) -> Builtin:
    return builtin(op, litert=litert, micro=micro)(lambda out, node: out.emit(name, node))


UNARY = [
    _unary(ops.ceil, "CEIL"),
    _unary(ops.exp, "EXP"),
    _unary(ops.floor, "FLOOR"),
    _unary(ops.log_softmax, "LOG_SOFTMAX"),
    _unary(ops.logical_not, "LOGICAL_NOT", Data.BOOL, Data.BOOL),
    _unary(ops.neg, "NEG", litert=FLOAT | INTEGERS),
    _unary(ops.round, "ROUND"),
]


def _needs_exact_kernel(node: Node) -> bool:
    """Return whether XNNPACK's approximation of a function could change a result.

    It misses the last bit, and is wrong for infinity, the largest numbers and 1 / sqrt(0). Its
    sines lose digits near their zeros, and on large angles.
    """
    (x,) = node.inputs
    if node.op is ops.rsqrt and value_range(x)[0] <= 0:
        return True
    if node.op in (ops.sin, ops.cos) and (
        Precision.INTERMEDIATE in node.precision or _LARGE_ANGLE < largest_magnitude(x) < math.inf
    ):
        return True
    if Precision.NORMALIZATION in node.precision:
        return False
    return must_be_exact(node.output) or may_receive_infinity(x, layers=1)


@builtin(ops.sqrt, ops.rsqrt, ops.log, ops.sin, ops.cos, litert=FLOAT, micro=FLOAT)
def approximated_by_xnnpack(out: Emitter, node: Node) -> None:
    x, name = out.tensor(node.inputs[0]), node.op.name.upper()
    if out.runtime.is_micro or not _needs_exact_kernel(node):
        out.emit(name, node)
        return
    # XNNPACK leaves a tensor of this many axes to the builtin kernel, which is exact.
    tall = out.reshape(x, (1,) * (_AXES_BEYOND_XNNPACK - x.type.rank) + x.type.shape)
    out.bind(node.output, out.reshape(out.apply(name, [tall], tall.type), x.type.shape))


def _emit_in_one_width(out: Emitter, name: str, node: Node, **options: Any) -> None:
    if has_mixed_widths(node):
        emit_in_int16(out, name, node, **options)
    else:
        out.emit(name, node, **options)


@builtin(ops.abs, litert=REAL_8, micro=REAL_16, rules=[gain_below(128)])
def abs_(out: Emitter, node: Node) -> None:
    _emit_in_one_width(out, "ABS", node)


@support_rule
def ordinary_slope(node: Node) -> str | None:
    """On quantized data, the slope is between 0 and 1."""
    is_ordinary = not node.output.quant or 0 < node.attrs.slope <= 1
    return None if is_ordinary else f"it is {node.attrs.slope}"


@builtin(ops.leaky_relu, litert=REAL_8, micro=REAL_16, rules=[gain_below(128), ordinary_slope])
def leaky_relu(out: Emitter, node: Node) -> None:
    _emit_in_one_width(out, "LEAKY_RELU", node, alpha=node.attrs.slope)


@support_rule
def one_width(node: Node) -> str | None:
    """Quantized operands and results have one width."""
    return "they differ" if has_mixed_widths(node) else None


@support_rule
def slopes_broadcast(node: Node) -> str | None:
    """Only the slopes broadcast."""
    return None if node.inputs[0].shape == node.output.shape else "the data does"


@builtin(
    ops.prelu,
    litert=FLOAT,
    micro=REAL_8,
    rules=[rank_at_most(4), slopes_broadcast],
    micro_rules=[one_width, gain_below(128)],
)
def prelu(out: Emitter, node: Node) -> None:
    out.emit("PRELU", node)


@builtin(ops.hardswish, litert=REAL_8, micro=REAL_8, rules=[one_width, gain_below(64)])
def hardswish(out: Emitter, node: Node) -> None:
    out.emit("HARD_SWISH", node)


@support_rule
def unit_alpha(node: Node) -> str | None:
    """Alpha is 1."""
    return None if node.attrs.alpha == 1 else f"it is {node.attrs.alpha}"


@builtin(ops.elu, litert=REAL_8, micro=REAL_8, rules=[unit_alpha], micro_rules=[one_width])
def elu(out: Emitter, node: Node) -> None:
    out.emit("ELU", node)


@builtin(ops.gelu, litert=REAL_8)
def gelu(out: Emitter, node: Node) -> None:
    out.emit("GELU", node, approximate=node.attrs.approximate == "tanh")


@support_rule
def tanh_approximation(node: Node) -> str | None:
    """The GELU is the approximation by tanh."""
    return None if node.attrs.approximate == "tanh" else "it is the exact one"


# As a decomposition, these steps would each be quantized, where one table is exact.
@builtin(ops.gelu, micro=FLOAT, rules=[tanh_approximation, rank_at_most(4)])
def gelu_by_sigmoid(out: Emitter, node: Node) -> None:
    x, apply, gain = out.tensor(node.inputs[0]), out.elementwise, 2 * math.sqrt(2 / math.pi)
    factor = apply("ADD", apply("MUL", apply("SQUARE", x), 0.044715 * gain), gain)
    out.bind(node.output, apply("MUL", x, apply("LOGISTIC", apply("MUL", x, factor))))


@builtin(
    ops.gelu,
    ops.elu,
    ops.erf,
    ops.sin,
    ops.cos,
    ops.neg,
    micro=Data.QUANTIZED_INT8,
    rules=[one_width, rank_at_most(4)],
    note="It is a lookup in a table of 256 results.",
)
def function_by_table(out: Emitter, node: Node) -> None:
    (x,), result = node.inputs, node.output.quant
    assert x.quant
    assert result
    least, most = x.quant.limits
    inputs = x.quant.dequantize(torch.arange(least, most + 1))
    table = out.constant(
        result.quantize(node.op.reference(inputs, **vars(node.attrs))), quant=result
    )
    positions = out.elementwise("ADD", out.cast(out.tensor(x), torch.int32), -least)
    out.emit("GATHER", node, [table, positions], axis=0)


@support_rule
def ordinary_input_scale(node: Node) -> str | None:
    """A quantized input has a scale between 2^-20 and 2."""
    quant = node.inputs[0].quant
    return f"it is {quant.scale:.3g}" if quant and not 2**-20 < quant.scale < 2 else None


@builtin(ops.sigmoid, ops.tanh, litert=REAL_8, micro=REAL_16, rules=[ordinary_input_scale])
def sigmoid_or_tanh(out: Emitter, node: Node) -> None:
    (x,), result = node.inputs, node.output.quant
    name = "LOGISTIC" if node.op is ops.sigmoid else "TANH"
    if not result or (x.dtype == torch.int8 and result == _INT8_RESULTS[node.op]):
        out.emit(name, node)
        return
    if out.runtime.is_micro:
        finer = out.apply(name, [as_int16(out, x)], node.output.type.quantized(_INT16_UNIT))
    else:
        finer = out.apply(name, [out.convert(out.tensor(x), None)], node.output.type.real)
    out.bind(node.output, out.convert(finer, result))


@support_rule
def short_quantized_rows(node: Node) -> str | None:
    """A quantized row has at most 4095 elements."""
    length = node.output.type.max_shape[-1]
    return f"it has {length}" if node.output.quant and length > _LONGEST_QUANTIZED_SOFTMAX else None


@builtin(
    ops.softmax,
    litert=FLOAT,
    micro=REAL_16,
    micro_rules=[ordinary_input_scale, short_quantized_rows],
)
def softmax(out: Emitter, node: Node) -> None:
    (x,), result = node.inputs, node.output.quant
    is_short = node.output.type.max_shape[-1] <= _LONGEST_INT8_SOFTMAX
    if not result or (x.dtype == torch.int8 and result == _PROBABILITY and is_short):
        out.emit("SOFTMAX", node, beta=1.0)
        return
    type = node.output.type.quantized(_FINE_PROBABILITY if x.dtype == torch.int8 else _INT16_UNIT)
    out.bind(
        node.output, out.convert(out.apply("SOFTMAX", [out.tensor(x)], type, beta=1.0), result)
    )


@builtin(ops.clamp, litert=REAL_8 | INTEGERS, micro=REAL_16 | INTEGERS, rules=[rank_at_most(4)])
def clamp(out: Emitter, node: Node) -> None:
    x, low, high = out.tensor(node.inputs[0]), node.attrs.low, node.attrs.high
    if x.type.dtype == torch.float32 and low == 0 and high in (None, 6):
        out.emit("RELU" if high is None else "RELU6", node)
        return
    for name, limit, side in (("MAXIMUM", low, 0), ("MINIMUM", high, 1)):
        if limit is not None and not _is_outside_type(limit, side, x.type):
            x = out.apply(name, [x, out.number(limit, x)], x.type)
    out.bind(node.output, x)


def _is_outside_type(limit: float, side: int, type: TensorType) -> bool:
    """Return whether no stored number exceeds a lower limit (side 0) or an upper one (side 1)."""
    if type.dtype.is_floating_point:
        return False
    least, most = Quantization(type.dtype).limits
    stored = (
        round(limit / type.quant.scale) + type.quant.zero_point
        if type.quant and math.isfinite(limit)
        else limit
    )
    return stored >= most if side else stored <= least
