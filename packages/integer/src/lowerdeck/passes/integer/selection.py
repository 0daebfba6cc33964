"""Quantized operators that only move, choose or convert elements."""

import torch

from lowerdeck.ir import Builder, Node, Quantization, Trait, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer.fixed import (
    Fixed,
    as_quantized,
    as_signed,
    quant_of,
    quantized_rewrite,
    stored_integers,
)


def _stored_as(b: Builder, x: Value, quant: Quantization) -> Value:
    """Return a float or quantized operand's integers under `quant`, and any other unchanged."""
    if x.quant == quant or x.type.real.dtype != torch.float32:
        return stored_integers(b, x)
    if x.real_data is not None:
        return b.constant(quant.quantize(x.real_data))
    return stored_integers(b, Fixed.of(b, x).to(quant))


def _step_of(number: float, quant: Quantization) -> int:
    return int(quant.quantize(torch.tensor([number], dtype=torch.float32)))


@quantized_rewrite(Trait.MOVEMENT, ops.where)
def move_integers(b: Builder, node: Node) -> Replacement:
    """Apply a movement operator or `where` directly to the stored integers."""
    quant = quant_of(node.output)
    changes = {"value": _step_of(node.attrs.value, quant)} if node.op is ops.pad else {}
    operands = (_stored_as(b, x, quant) for x in node.inputs)
    return as_quantized(b, b.apply(node.op, *operands, **vars(node.attrs) | changes), quant)


@quantized_rewrite(ops.amax, ops.amin, ops.max_pool)
def extreme_of_integers(b: Builder, node: Node) -> Replacement:
    """Take a maximum or minimum of the stored integers, since quantization keeps the order."""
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
    """Take `argmax` of the stored integers, reversed for `argmin`. Ties go to the first index."""
    x = Fixed.of(b, node.inputs[0]).value
    return b.argmax(reverse_order(b, x) if node.op is ops.argmin else x, axes=node.attrs.axes)


@quantized_rewrite(ops.clamp)
def clamp_integers(b: Builder, node: Node) -> Replacement:
    """Clamp the stored integers to the quantized limits, unless saturation already does that."""
    quant = as_signed(quant_of(node.output))
    low, high = (
        extreme if limit is None else _step_of(limit, quant)
        for limit, extreme in zip((node.attrs.low, node.attrs.high), quant.limits, strict=True)
    )
    x = _stored_as(b, node.inputs[0], quant)
    x = x if (low, high) == quant.limits else b.clamp(x, low, high)
    return Fixed.of(b, as_quantized(b, x, quant)).to(quant_of(node.output))


@quantized_rewrite(ops.quantize)
def requantize(b: Builder, node: Node) -> Replacement:
    """Convert between two quantizations with a `rescale`."""
    return Fixed.of(b, node.inputs[0]).to(quant_of(node.output))


@rewrite(ops.quantize, ops.dequantize)
def convert_through_int8(b: Builder, node: Node) -> Replacement:
    """Convert between float and uint8 in two steps, through int8."""
    (x,), result = node.inputs, node.output
    if x.quant and x.dtype == torch.uint8 and not result.quant:
        return b.convert(b.convert(x, as_signed(x.quant)), None)
    if result.quant and result.dtype == torch.uint8 and not x.quant:
        return b.convert(b.convert(x, as_signed(result.quant)), result.quant)
    return None


def through_floats(b: Builder, node: Node) -> Replacement:
    """Dequantize a node's operands, compute it in float, and quantize its results again.

    A target makes this its last `Rewrite`, for the operators that no integer rewrite accepts.
    """
    is_conversion = node.op in (ops.quantize, ops.dequantize) or Trait.STORED in node.op.traits
    if is_conversion or not any(x.quant for x in (*node.inputs, *node.outputs)):
        return None
    results = b.emit(node.op, [b.convert(x, None) for x in node.inputs], **vars(node.attrs))
    return [b.convert(new, old.quant) for new, old in zip(results, node.outputs, strict=True)]
