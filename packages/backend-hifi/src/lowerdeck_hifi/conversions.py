"""Rewrites of quantizing, dequantizing and requantizing, for nnlib's conversion kernels."""

import math

import numpy as np
import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer import as_quantized, as_signed, quant_of, stored_integers
from lowerdeck_hifi import operators
from lowerdeck_hifi.fixed_point import split_scale

_ONE = split_scale(1.0)


def _has_kernel(source: torch.dtype, result: torch.dtype) -> bool:
    """Return whether nnlib requantizes directly from one type to the other."""
    return {source, result} in ({torch.int8, torch.uint8}, {torch.int8, torch.int16}) or (
        source == result and source in (torch.int8, torch.int16)
    )


def stored_as(b: Builder, x: Value, quant: Quantization) -> Value:
    """Return the plain integers that hold a quantized value, or any constant, under `quant`."""
    if x.quant == quant:
        return stored_integers(b, x)
    if x.real_data is not None:
        return b.constant(quant.quantize(x.real_data))
    source = quant_of(x)
    if not _has_kernel(source.dtype, quant.dtype):
        between = as_signed(source if source.dtype == torch.uint8 else quant)
        return stored_as(b, as_quantized(b, stored_as(b, x, between), between), quant)
    return b.apply(
        operators.requantize,
        stored_integers(b, x),
        dtype=quant.dtype,
        zero_points=(source.zero_point, quant.zero_point),
        scale=split_scale(source.scale / quant.scale),
    )


@rewrite(ops.quantize)
def quantize_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite `quantize` as `quantize_floats`, or as `requantize` if its input is quantized."""
    (x,), quant = node.inputs, quant_of(node.output)
    if x.quant:
        return as_quantized(b, stored_as(b, x, quant), quant)
    parameters = {"dtype": quant.dtype, "scale": quant.scale, "zero_point": quant.zero_point}
    return as_quantized(b, b.apply(operators.quantize_floats, x, **parameters), quant)


@rewrite(ops.rescale)
def rescale_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a `rescale` among 8 and 16 bits as nnlib's `requantize`."""
    (x, multiplier, shift), attrs = node.inputs, node.attrs
    assert multiplier.data is not None
    assert shift.data is not None
    if not _has_kernel(x.dtype, attrs.dtype):
        return None
    return b.apply(
        operators.requantize,
        x,
        dtype=attrs.dtype,
        zero_points=(attrs.input_zero_point, attrs.output_zero_point),
        scale=split_scale(int(multiplier.data) / 2 ** int(shift.data)),
    )


def _flips_sign_bit(node: Node) -> bool:
    """Return whether a `requantize` only converts between int8 and uint8, which loses nothing."""
    before, after = node.attrs.zero_points
    offsets = {(torch.int8, torch.uint8): 128, (torch.uint8, torch.int8): -128}
    offset = offsets.get((node.inputs[0].dtype, node.output.dtype))
    return bool(node.attrs.scale == _ONE and after - before == offset)


@rewrite(operators.requantize)
def cancel_sign_flips(b: Builder, node: Node) -> Replacement:
    """Remove a conversion between int8 and uint8 that undoes the one before it.

    Most kernels are signed, so a run of uint8 operators then converts only at its boundary.
    """
    inner = node.inputs[0].made_by(operators.requantize)
    return inner.inputs[0] if inner and _flips_sign_bit(inner) and _flips_sign_bit(node) else None


@rewrite(operators.requantize)
def quantize_directly_to_int16(b: Builder, node: Node) -> Replacement:
    """Quantize floats straight to int16 for a 16-bit kernel, without rounding to 8 bits first."""
    x, (multiplier, shift) = node.inputs[0], node.attrs.scale
    while flip := x.made_by(operators.requantize):
        if not _flips_sign_bit(flip):
            return None
        x = flip.inputs[0]
    inner = x.made_by(operators.quantize_floats)
    if not inner or x.dtype == torch.int16 or node.output.dtype != torch.int16:
        return None
    scale = float(np.float32(inner.attrs.scale / math.ldexp(multiplier, shift - 31)))
    zero_point = node.attrs.zero_points[1]
    return b.like(inner, *inner.inputs, dtype=torch.int16, scale=scale, zero_point=zero_point)


@rewrite(operators.quantize_floats)
def quantize_before_transposing(b: Builder, node: Node) -> Replacement:
    """Quantize floats before they are transposed or reshaped, and not after.

    An image then moves as bytes, and the arena never holds two float copies of it.
    """
    moved = node.inputs[0].made_by(ops.transpose, ops.reshape)
    if not moved or not moved.output.only_user:
        return None
    return b.like(moved, b.like(node, moved.inputs[0]))


@rewrite(ops.transpose)
def transpose_before_dequantizing(b: Builder, node: Node) -> Replacement:
    """Transpose integers before they are dequantized, and not after, which moves fewer bytes."""
    source = node.inputs[0].made_by(ops.dequantize)
    if not source or not source.output.only_user:
        return None
    (x,) = source.inputs
    return b.convert(as_quantized(b, b.like(node, stored_integers(b, x)), x.quant), None)
