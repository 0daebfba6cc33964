"""Lowerings of plain float arithmetic, logic and conversions, for a target with no library."""

import numpy as np
import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels import operators, rules
from lowerdeck.c_folder.kernels.calls import (
    call_binary,
    call_flat,
    call_float_unary,
    call_typed_binary,
)
from lowerdeck.c_folder.kernels.rules import NOTE
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.ir import Builder, Node, Quantization, ops
from lowerdeck.passes import Replacement, rewrite

_IN_THE_C_LIBRARY = {
    ops.abs: "fabsf",
    ops.sqrt: "sqrtf",
    ops.log: "logf",
    ops.sin: "sinf",
    ops.cos: "cosf",
    ops.tanh: "tanhf",
    ops.floor: "floorf",
    ops.ceil: "ceilf",
    ops.round: "nearbyintf",
}
_LOGIC = {ops.logical_and: "ld_bitwise_and_i8", ops.logical_or: "ld_bitwise_or_i8"}

binary = lowering(ops.add, ops.sub, ops.mul, ops.div, rules=[rules.floats], note=NOTE)(
    call_typed_binary
)

unary = lowering(ops.neg, ops.sigmoid, rules=[rules.floats], note=NOTE)(call_float_unary)

where = lowering(ops.where, note=NOTE)(call_typed_binary)


@lowering(*_IN_THE_C_LIBRARY, rules=[rules.floats], note="The C library.")
def function(out: Emitter, node: Node) -> None:
    call_flat(out, node, "ld_map_f32", _IN_THE_C_LIBRARY[node.op], may_overwrite=True)


@lowering(*_LOGIC, rules=[rules.booleans], note=NOTE)
def logic(out: Emitter, node: Node) -> None:
    call_binary(out, node, _LOGIC[node.op])


@rewrite(ops.logical_not)
def not_by_comparison(b: Builder, node: Node) -> Replacement:
    """Rewrite `logical_not` as a comparison with false."""
    return b.equal(node.inputs[0], 0)


@rewrite(ops.floor, ops.ceil, ops.round)
def integers_are_whole(b: Builder, node: Node) -> Replacement:
    """Remove the rounding of integers."""
    (x,) = node.inputs
    return None if x.type.real.dtype.is_floating_point else x


def _conversion(node: Node) -> Quantization | None:
    """Return the quantization of a conversion between float32 and integers with one scale."""
    real, stored = sorted((node.inputs[0], node.output), key=lambda x: bool(x.quant))
    quant = stored.quant
    is_simple = quant and quant.is_per_tensor and quant.width <= 16
    return quant if is_simple and real.dtype == torch.float32 and not real.quant else None


@rewrite(ops.quantize)
def quantize_by_product(b: Builder, node: Node) -> Replacement:
    """Rewrite `quantize` as a product with the scale's reciprocal, which is faster than a division.

    The two can round differently, and the self-test expects exactly what the graph computes.
    """
    if not (quant := _conversion(node)):
        return None
    stored = b.apply(
        operators.quantize_by_reciprocal,
        node.inputs[0],
        dtype=quant.dtype,
        reciprocal=float(np.float32(1) / np.float32(quant.scale)),
        zero_point=quant.zero_point,
        limits=quant.limits,
    )
    return b.reinterpret(stored, to=quant)


@lowering(operators.quantize_by_reciprocal, note=NOTE)
def quantize(out: Emitter, node: Node) -> None:
    attrs, kernel = node.attrs, f"ld_quantize_{TYPE_CODES[node.output.dtype]}"
    call_flat(out, node, kernel, attrs.reciprocal, attrs.zero_point, *attrs.limits)


@support_rule
def one_scale(node: Node) -> str | None:
    """The conversion is from 8 or 16 bits with one scale for the whole tensor, to float32."""
    return None if _conversion(node) else f"it converts {node.inputs[0].type} to {node.output.type}"


@lowering(ops.dequantize, rules=[one_scale], exempt_from=[rules.not_quantized], note=NOTE)
def dequantize(out: Emitter, node: Node) -> None:
    quant = node.inputs[0].quant
    assert quant
    call_flat(out, node, f"ld_dequantize_{TYPE_CODES[quant.dtype]}", quant.scale, quant.zero_point)
