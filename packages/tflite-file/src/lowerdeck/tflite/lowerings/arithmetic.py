"""Elementwise arithmetic, comparisons and selections."""

import torch

from lowerdeck.backend import support_rule
from lowerdeck.ir import Node, Op, ops
from lowerdeck.passes import fits, uniform, value_range
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import (
    FLOAT,
    INTEGERS,
    PLAIN,
    REAL_8,
    REAL_16,
    Builtin,
    Data,
    builtin,
)
from lowerdeck.tflite.lowerings.widths import emit_arithmetic, has_mixed_widths, widened
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.rules import few_axes_broadcast, gain_below

_ARITHMETIC = {ops.add: "ADD", ops.sub: "SUB", ops.mul: "MUL"}
_SAFE_MAGNITUDE = 2.0**31 - 1024
"""A number whose float32 estimate is smaller than this fits in int32."""
_REFINEMENTS = 3
"""Each estimate of a quotient adds at least 21 correct bits, and int64 has 63."""
_EXPONENTS_OF_PRODUCTS = (-2, -1, -0.5, 0.5, 2, 3, 4)


def require_int32(out: Emitter, node: Node, estimate: Tensor) -> None:
    """Fail the call unless the numbers that a float32 tensor estimates fit in int32."""
    message = (
        f"An int64 value is beyond the range of int32, in which {out.runtime.name} computes it: "
        f"{node.origin}"
    )
    out.require(message, out.elementwise("LESS", out.elementwise("ABS", estimate), _SAFE_MAGNITUDE))


def may_exceed_stored_type(out: Emitter, node: Node) -> bool:
    """Return whether a node's int64 result is stored as int32, without a proof that it fits."""
    is_narrowed = out.runtime.is_micro and node.output.dtype == torch.int64
    return is_narrowed and not fits(node.output, torch.int32)


def _check_overflow(out: Emitter, node: Node) -> None:
    if may_exceed_stored_type(out, node):
        floats = (out.cast(x, torch.float32) for x in out.operands(node))
        require_int32(out, node, out.elementwise(_ARITHMETIC[node.op], *floats))


@builtin(
    ops.add,
    ops.sub,
    litert=REAL_8 | INTEGERS,
    micro=REAL_16 | INTEGERS,
    rules=[few_axes_broadcast, gain_below(4096)],
)
def add_or_sub(out: Emitter, node: Node) -> None:
    _check_overflow(out, node)
    emit_arithmetic(out, _ARITHMETIC[node.op], node, power_of_two_scales=False)


@support_rule
def product_fits(node: Node) -> str | None:
    """A quantized product still fits in 32 bits on the result's scale."""
    left, right, result = (x.quant for x in (*node.inputs, node.output))
    if not (left and right and result):
        return None
    if has_mixed_widths(node):
        left, right, result = map(widened, (left, right, result))
    gain = left.scale * right.scale / result.scale
    return None if gain <= (1 if result.width == 16 else 128) else f"it is scaled by {gain:.3g}"


@builtin(
    ops.mul,
    litert=REAL_8 | INTEGERS,
    micro=REAL_16 | INTEGERS,
    rules=[few_axes_broadcast, product_fits],
)
def mul(out: Emitter, node: Node) -> None:
    _check_overflow(out, node)
    emit_arithmetic(out, "MUL", node)


@builtin(ops.div, litert=FLOAT, micro=FLOAT, rules=[few_axes_broadcast])
def div(out: Emitter, node: Node) -> None:
    out.emit_fused("DIV", node)


@support_rule
def needs_general_power(node: Node) -> str | None:
    """The exponent is not one that a few products or a root compute faster."""
    exponent = uniform(node.inputs[1])
    return f"it is {exponent}" if exponent in _EXPONENTS_OF_PRODUCTS else None


@builtin(ops.pow, litert=FLOAT, rules=[few_axes_broadcast, needs_general_power])
def pow_(out: Emitter, node: Node) -> None:
    out.emit("POW", node)


@builtin(ops.floor_div, ops.remainder, litert=INTEGERS, rules=[few_axes_broadcast])
def floored_division(out: Emitter, node: Node) -> None:
    if node.op is ops.remainder:
        out.emit("FLOOR_MOD", node)
    elif all(fits(x, torch.int32) for x in node.inputs):
        narrow = (out.cast(x, torch.int32) for x in out.operands(node))
        out.bind(node.output, out.cast(out.elementwise("FLOOR_DIV", *narrow), node.output.dtype))
    else:
        out.bind(node.output, _int64_quotient(out, *out.operands(node)))


def _int64_quotient(out: Emitter, x: Tensor, divisor: Tensor) -> Tensor:
    """Divide int64s, which no kernel does, by adding up float32 estimates of what is left."""
    apply, real_divisor = out.elementwise, out.cast(divisor, torch.float32)
    remainder = out.cast(apply("FLOOR_MOD", x, divisor), torch.float32)

    def estimate(dividend: Tensor) -> Tensor:
        multiple = apply("SUB", out.cast(dividend, torch.float32), remainder)
        return out.cast(apply("ROUND", apply("DIV", multiple, real_divisor)), torch.int64)

    quotient = estimate(x)
    for _ in range(_REFINEMENTS):
        left = apply("SUB", x, apply("MUL", quotient, divisor))
        quotient = apply("ADD", quotient, estimate(left))
    return quotient


@builtin(ops.floor_div, ops.remainder, micro=INTEGERS, rules=[few_axes_broadcast])
def floored_division_by_truncation(out: Emitter, node: Node) -> None:
    (x, divisor), apply = out.operands(node), out.elementwise
    low, high = value_range(node.inputs[1])
    if low <= 0 <= high:
        out.require(f"An integer is divided by zero: {node.origin}", apply("NOT_EQUAL", divisor, 0))
    if low <= -1 <= high and value_range(node.inputs[0])[0] <= torch.iinfo(torch.int32).min:
        # The least int32 has no negation, and dividing it by -1 ends the process on some CPUs.
        pair = apply("NOT_EQUAL", x, torch.iinfo(torch.int32).min), apply("NOT_EQUAL", divisor, -1)
        out.require(f"An integer quotient overflows: {node.origin}", apply("LOGICAL_OR", *pair))
    quotient = apply("DIV", x, divisor)
    if low < 0 or value_range(node.inputs[0])[0] < 0:
        is_inexact = apply("NOT_EQUAL", apply("MUL", quotient, divisor), x)
        is_negative = apply("NOT_EQUAL", apply("LESS", x, 0), apply("LESS", divisor, 0))
        steps_down = out.cast(apply("LOGICAL_AND", is_inexact, is_negative), torch.int32)
        quotient = apply("SUB", quotient, steps_down)
    is_quotient = node.op is ops.floor_div
    out.bind(
        node.output, quotient if is_quotient else apply("SUB", x, apply("MUL", quotient, divisor))
    )


@builtin(ops.remainder, micro=FLOAT, rules=[few_axes_broadcast])
def float_remainder(out: Emitter, node: Node) -> None:
    out.emit("FLOOR_MOD", node)


def _binary(op: Op, name: str, litert: Data, micro: Data) -> Builtin:
    declare = builtin(op, litert=litert, micro=micro, rules=[few_axes_broadcast])
    return declare(lambda out, node: out.emit(name, node))


_ORDERED = FLOAT | INTEGERS

BINARY = [
    _binary(ops.maximum, "MAXIMUM", REAL_8 | INTEGERS, REAL_16 | INTEGERS),
    _binary(ops.minimum, "MINIMUM", REAL_8 | INTEGERS, REAL_16 | INTEGERS),
    _binary(ops.equal, "EQUAL", _ORDERED | Data.BOOL, _ORDERED | Data.BOOL),
    _binary(ops.not_equal, "NOT_EQUAL", _ORDERED | Data.BOOL, _ORDERED | Data.BOOL),
    _binary(ops.less, "LESS", _ORDERED, _ORDERED),
    _binary(ops.less_equal, "LESS_EQUAL", _ORDERED, _ORDERED),
    _binary(ops.logical_and, "LOGICAL_AND", Data.BOOL, Data.BOOL),
    _binary(ops.logical_or, "LOGICAL_OR", Data.BOOL, Data.BOOL),
]


@builtin(
    ops.where,
    litert=PLAIN | REAL_8,
    micro=REAL_16 | Data.INT8 | Data.INT16,
    data=slice(1, None),
    rules=[few_axes_broadcast],
)
def where(out: Emitter, node: Node) -> None:
    out.emit("SELECT_V2", node)
