"""Runs 16-bit sigmoids, tanhs and an LSTM's cell state on nnlib's kernels.

Those kernels have fixed scales, all powers of two. `result_scale` has the quantizer give them to
the neighbouring values, so that a recurrent step needs no conversions between its kernels.
"""

import math

import torch

from lowerdeck.ir import Builder, Node, Precision, Quantization, Trait, Value, ops
from lowerdeck.passes import Replacement
from lowerdeck.passes.integer import as_quantized, quant_of, quantized_rewrite, stored_integers
from lowerdeck_hifi import curves, operators
from lowerdeck_hifi.conversions import stored_as

_KERNELS = {ops.sigmoid: operators.int16_sigmoid, ops.tanh: operators.int16_tanh}
_UNIT = Quantization(torch.int16, curves.RESULT_SCALE)
_LARGEST_SHIFT = 13
"""The kernels multiply their input by 3 << shift, which must fit in 16 bits."""

# A table adapts to a range, and the kernels do not. So data whose own scale is finer than these
# keeps a table. In a recurrent step, rounding the weights adds far more noise than either.
_FINEST_INPUT = {ops.sigmoid: 2.0**-15, ops.tanh: 2.0**-13}
_FINEST_RESULT = 2.0**-16
_FINEST_RECURRENT_INPUT, _FINEST_RECURRENT_RESULT = 2.0**-16, 2.0**-17


def is_recurrent(node: Node) -> bool:
    """Return whether a node is part of a recurrent layer or cell."""
    return bool(node.precision & (Precision.SEQUENCE | Precision.GATED))


def result_scale(node: Node, calibrated: Quantization) -> Quantization:
    """Give a 16-bit result the scale of nnlib's kernels, if it is near the calibrated one."""
    if calibrated.dtype != torch.int16 or calibrated.zero_point:
        return calibrated
    if node.op in _KERNELS:
        finest = _FINEST_RECURRENT_RESULT if is_recurrent(node) else _FINEST_RESULT
        return _UNIT if calibrated.scale >= finest else calibrated
    is_arithmetic = node.op is ops.linear or Trait.ELEMENTWISE in node.op.traits
    if not is_recurrent(node) or not is_arithmetic:
        return calibrated
    scale = 2.0 ** math.ceil(math.log2(calibrated.scale))
    if scale >= _FINEST_RECURRENT_INPUT and _only_feeds_gates(node.output):
        scale = max(scale, curves.INPUT_SCALE)
    return Quantization(torch.int16, scale)


def _only_feeds_gates(x: Value) -> bool:
    return all(
        user.op in _KERNELS or (user.op is ops.slice and _only_feeds_gates(user.output))
        for user in x.users
    )


def _exponent(quant: Quantization | None) -> int | None:
    """Return n if a quantization is symmetric int16 with a scale of 2^n."""
    if not quant or quant.dtype != torch.int16 or quant.zero_point or not quant.is_per_tensor:
        return None
    fraction, exponent = math.frexp(quant.scale)
    return exponent - 1 if fraction == 0.5 else None


@quantized_rewrite(ops.add)
def cell_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite an LSTM's `forget_gate * cell + input_gate * candidate` as `update_cell`."""
    kept, added = (x.made_by(ops.mul) if x.only_user else None for x in node.inputs)
    if not kept or not added or Precision.GATED not in node.precision:
        return None
    (forget_gate, cell), (input_gate, candidate) = kept.inputs, added.inputs
    gates, exponent = (forget_gate, candidate, input_gate), _exponent(cell.quant)
    if exponent is None or any(x.quant != _UNIT or x.shape != cell.shape for x in gates):
        return None
    # The kernel saturates both terms and their sum at the cell's own range.
    shift, least = -30 - exponent, max(quant_of(x).scale for x in (node.output, added.output))
    if 2.0**exponent < least or not -31 <= shift <= -1:
        return None
    operands = (stored_integers(b, x) for x in (cell, *gates))
    updated = b.apply(operators.update_cell, *operands, shift=shift)
    return b.convert(as_quantized(b, updated, cell.quant), node.output.quant)


@quantized_rewrite(*_KERNELS)
def curve_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a 16-bit `sigmoid` or `tanh` as `int16_sigmoid` or `int16_tanh`."""
    (x,), quant = node.inputs, quant_of(node.inputs[0])
    finest = _FINEST_RECURRENT_INPUT if is_recurrent(node) else _FINEST_INPUT[node.op]
    if node.output.quant != _UNIT or quant.dtype != torch.int16 or quant.scale < finest:
        return None
    # nnlib's general multiplier means one thing on cores with activation instructions, and
    # another on the rest. Only a shift is the same on all.
    shift = max(math.ceil(math.log2(quant.scale / curves.INPUT_SCALE)), 0)
    if _exponent(quant) is None or shift > _LARGEST_SHIFT:
        # Both functions are flat beyond 16, where this conversion saturates.
        shift = min(shift, 1)
    source = stored_as(b, x, Quantization(torch.int16, curves.INPUT_SCALE * 2**shift))
    return as_quantized(b, b.apply(_KERNELS[node.op], source, shift=shift), _UNIT)
