"""Quantized operators that only move, choose or convert elements."""

import torch

from lowerdeck.ir import Builder, Node, Quantization, Trait, Value, ops
from lowerdeck.passes.integer.fixed import (
    Fixed,
    as_signed,
    quant_of,
    quantized_rewrite,
    stored,
    typed,
)
from lowerdeck.passes.rewriting import Replacement, rewrite


def _stored_as(b: Builder, x: Value, quant: Quantization) -> Value:
    """A real operand's integers under a quantization, and any other operand as it is."""
    if x.quant == quant or x.type.real.dtype != torch.float32:
        return stored(b, x)
    if x.real_data is not None:
        return b.constant(quant.quantize(x.real_data))
    return stored(b, Fixed.of(b, x).to(quant))


def _step_of(number: float, quant: Quantization) -> int:
    return int(quant.quantize(torch.tensor([number], dtype=torch.float32)))


@quantized_rewrite(Trait.MOVEMENT, ops.where)
def move_integers(b: Builder, node: Node) -> Replacement:
    """Moving and choosing work on the stored integers."""
    quant = quant_of(node.output)
    changes = {"value": _step_of(node.attrs.value, quant)} if node.op is ops.pad else {}
    operands = (_stored_as(b, x, quant) for x in node.inputs)
    return typed(b, b.apply(node.op, *operands, **vars(node.attrs) | changes), quant)


@quantized_rewrite(ops.amax, ops.amin, ops.max_pool)
def extreme_of_integers(b: Builder, node: Node) -> Replacement:
    """The stored integers are in the order of the real numbers."""
    x = Fixed.of(b, node.inputs[0])
    return x.with_value(b.apply(node.op, x.value, **vars(node.attrs))).to(quant_of(node.output))


def reverse_order(b: Builder, x: Value) -> Value:
    """Compute -1 - x, which reverses the order of signed integers. Unlike -x it cannot overflow."""
    if x.dtype == torch.int8:
        return b.table(x, b.constant(torch.arange(127, -129, -1), torch.int8))
    reversed_int32 = b.sub(-1, Fixed(b, x, 1.0, 2**16).in_int32().value)
    return Fixed(b, reversed_int32, 1.0, 2**16).at(1.0, x.dtype).value


@quantized_rewrite(ops.argmax, ops.argmin)
def index_among_integers(b: Builder, node: Node) -> Replacement:
    """For `argmin`, -1 - x reverses the order exactly, so ties still go to the first index."""
    x = Fixed.of(b, node.inputs[0]).value
    return b.argmax(reverse_order(b, x) if node.op is ops.argmin else x, axes=node.attrs.axes)


@quantized_rewrite(ops.clamp)
def clamp_integers(b: Builder, node: Node) -> Replacement:
    """The limits are rounded to steps. Where saturation already keeps to them, nothing is left."""
    quant = as_signed(quant_of(node.output))
    low, high = (
        end if limit is None else _step_of(limit, quant)
        for limit, end in zip((node.attrs.low, node.attrs.high), quant.limits, strict=True)
    )
    x = _stored_as(b, node.inputs[0], quant)
    x = x if (low, high) == quant.limits else b.clamp(x, low, high)
    return Fixed.of(b, typed(b, x, quant)).to(quant_of(node.output))


@quantized_rewrite(ops.quantize)
def requantize(b: Builder, node: Node) -> Replacement:
    """A change of scale is a `rescale`."""
    return Fixed.of(b, node.inputs[0]).to(quant_of(node.output))


@rewrite(ops.quantize, ops.dequantize)
def convert_through_int8(b: Builder, node: Node) -> Replacement:
    """Between float and uint8 lies int8."""
    (x,), result = node.inputs, node.output
    if x.quant and x.dtype == torch.uint8 and not result.quant:
        return b.convert(b.convert(x, as_signed(x.quant)), None)
    if result.quant and result.dtype == torch.uint8 and not x.quant:
        return b.convert(b.convert(x, as_signed(result.quant)), result.quant)
    return None
