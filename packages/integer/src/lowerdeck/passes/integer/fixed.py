"""Fixed-point arithmetic that tracks scales and worst cases, so that nothing can overflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from lowerdeck.ir import Builder, Node, Op, Quantization, Trait, Value, ops
from lowerdeck.passes import Replacement, Rewrite, rewrite

ROOM = 2.0**29
"""The largest magnitude that a rescale's result may have before it is saturated to its type."""

# Some NPUs fuse an addition with its rescales only if the larger factor is exactly this.
_ADDITION_GAINS = {torch.int8: 2.0**19, torch.int16: 2.0**14}
_CONSTANT_STEPS = 32767

_Function = Callable[[Builder, Node], Replacement]


def quantized_rewrite(*roots: Op | Trait) -> Callable[[_Function], Rewrite]:
    """Declare a rewrite that applies only to quantized nodes with static shapes.

    It is skipped for a node that has a float input or output, other than a constant.
    """

    def declare(function: _Function) -> Rewrite:
        @functools.wraps(function)
        def guarded(b: Builder, node: Node) -> Replacement:
            values = [*(x for x in node.inputs if x.quant or not x.is_constant), *node.outputs]
            applies = any(x.quant for x in values) and all(
                x.type.is_static and not x.dtype.is_floating_point for x in values
            )
            return function(b, node) if applies else None

        return Rewrite(roots, guarded)

    return declare


def quant_of(x: Value) -> Quantization:
    """Return the quantization of a value that is known to be quantized."""
    assert x.quant
    return x.quant


def stored_integers(b: Builder, x: Value) -> Value:
    """Return the stored integers of a quantized value, and any other value unchanged."""
    if not x.quant:
        return x
    source = x.made_by(ops.reinterpret)
    return stored_integers(b, source.inputs[0]) if source else b.reinterpret(x, to=None)


def as_quantized(b: Builder, integers: Value, quant: Quantization | None) -> Value:
    """Give plain integers a quantization, without changing them. With None, return them as is."""
    return b.reinterpret(integers, to=quant) if quant else integers


@rewrite(ops.reinterpret)
def cancel_reinterprets(b: Builder, node: Node) -> Replacement:
    """Remove two `reinterpret` nodes in a row that undo each other."""
    inner = node.inputs[0].made_by(ops.reinterpret)
    return inner.inputs[0] if inner and inner.inputs[0].quant == node.attrs.to else None


def as_signed(quant: Quantization) -> Quantization:
    """Return the equivalent int8 quantization of a uint8 one, and any other unchanged."""
    return quant.shifted_to(torch.int8) if quant.dtype == torch.uint8 else quant


def rescale(
    b: Builder,
    x: Value,
    factors: float | torch.Tensor,
    dtype: torch.dtype,
    input_zero_point: int = 0,
    output_zero_point: int = 0,
) -> Value:
    """Multiply integers by a real factor, or by one for each channel, with a `rescale` node."""
    bits, width = (15, torch.int16) if x.dtype == torch.int64 else (31, torch.int32)
    exact = np.atleast_1d(np.asarray(factors, dtype=np.float64))
    shifts = (bits - np.frexp(exact)[1]).clip(2, 62)
    multipliers = np.rint(np.ldexp(exact, shifts)).clip(0, 2**bits - 1)
    return b.rescale(
        x,
        b.constant(multipliers, width),
        b.constant(shifts, torch.int8),
        dtype=dtype,
        input_zero_point=input_zero_point,
        output_zero_point=output_zero_point,
    )


def _flip_sign_bit(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    """Convert uint8 to int8 or back by an offset of 128, which keeps the order."""
    return rescale(b, x, 1.0, dtype, *((128, 0) if dtype == torch.int8 else (0, 128)))


@dataclass(frozen=True)
class Fixed:
    """A fixed-point tensor: signed integers that represent (value - zero_point) * scale.

    Its operators add integer nodes to the graph, and choose scales on which no result can overflow.
    Only int8 values have a zero point.
    """

    b: Builder
    value: Value
    scale: float
    bound: float
    """The largest distance of any element from the zero point."""
    zero_point: int = 0

    @staticmethod
    def of(b: Builder, x: Value) -> Fixed:
        """Convert a quantized value to fixed point, or round a float constant to 16 bits."""
        if x.quant is None or not x.quant.is_per_tensor:
            assert x.real_data is not None
            data = x.real_data.nan_to_num(0.0).double()
            scale = float(data.abs().max()) / _CONSTANT_STEPS or 1.0
            return Fixed(b, b.constant((data / scale).round(), torch.int32), scale, _CONSTANT_STEPS)
        quant, value = as_signed(x.quant), stored_integers(b, x)
        if value.dtype != quant.dtype:
            value = _flip_sign_bit(b, value, torch.int8)
        bound = max(abs(limit - quant.zero_point) for limit in quant.limits)
        if quant.zero_point and quant.dtype != torch.int8:
            return Fixed(b, b.sub(b.cast(value, torch.int32), quant.zero_point), quant.scale, bound)
        return Fixed(b, value, quant.scale, bound, quant.zero_point)

    def with_value(self, value: Value) -> Fixed:
        """Return a `Fixed` of other integers, with this one's scale, bound and zero point."""
        return replace(self, value=value)

    def times(self, factor: float) -> Fixed:
        """Multiply by a positive number. This changes only the scale, and adds no node."""
        return replace(self, scale=self.scale * factor)

    def at(self, scale: float, dtype: torch.dtype = torch.int32, zero_point: int = 0) -> Fixed:
        """Rescale to the nearest integers on another scale, saturating to `dtype`."""
        b, value, factor = self.b, self.value, self.scale / scale
        if value.dtype == dtype and zero_point == self.zero_point and abs(factor - 1) < 1e-6:
            return replace(self, scale=scale)
        most = torch.iinfo(dtype).max + 1 + abs(zero_point)
        # A larger factor would change nothing, since at this one every non-zero input saturates.
        factor = min(factor, most)
        if self.bound * factor > ROOM and value.dtype != torch.int64:
            limit = math.floor(ROOM / factor) - 1
            clamped = b.clamp(self.in_int32().value, -limit, limit)
            return Fixed(b, clamped, factor * scale, limit).at(scale, dtype, zero_point)
        result = rescale(b, value, factor, dtype, self.zero_point, zero_point)
        return Fixed(b, result, scale, min(math.ceil(self.bound * factor), most), zero_point)

    def in_int32(self) -> Fixed:
        """Convert to int32 on the same scale, with the zero point subtracted."""
        return self.at(self.scale)

    def to(self, quant: Quantization) -> Value:
        """Requantize to a value that has the quantization `quant`."""
        signed = as_signed(quant)
        if signed.zero_point and signed.dtype != torch.int8:
            value = self.b.add(self.at(signed.scale).value, signed.zero_point)
            value = rescale(self.b, value, 1.0, signed.dtype)
        else:
            value = self.at(signed.scale, signed.dtype, signed.zero_point).value
        if signed.dtype != quant.dtype:
            value = _flip_sign_bit(self.b, value, quant.dtype)
        return as_quantized(self.b, value, quant)

    def aligned(self, other: Fixed) -> tuple[Fixed, Fixed]:
        """Convert both tensors to int32 on one scale, with enough headroom to add them."""
        if self.scale == other.scale and self.bound + other.bound < 2 * ROOM:
            return self.in_int32(), other.in_int32()
        scale = max(x.scale / x._most_gain() for x in (self, other))
        return self.at(scale), other.at(scale)

    def _most_gain(self) -> float:
        return _ADDITION_GAINS.get(self.value.dtype) or 2.0 ** math.floor(
            math.log2(ROOM / self.bound)
        )

    def __add__(self, other: Fixed) -> Fixed:
        return self._combined(ops.add, other)

    def __sub__(self, other: Fixed) -> Fixed:
        return self._combined(ops.sub, other)

    def _combined(self, op: Op, other: Fixed) -> Fixed:
        left, right = self.aligned(other)
        value = self.b.apply(op, left.value, right.value)
        return Fixed(self.b, value, left.scale, left.bound + right.bound)

    def __mul__(self, other: Fixed) -> Fixed:
        return self.product(other, 2.0**31 - 1)

    def product(self, other: Fixed, bound: float) -> Fixed:
        """Multiply, and drop as many low bits as it takes to stay within `bound`."""
        b, full = self.b, self.bound * other.bound
        shift = max(math.ceil(math.log2(full / bound)), 0)
        operands = self.in_int32().value, other.in_int32().value
        value = b.mul_shift(*operands, shift=shift) if shift else b.mul(*operands)
        return Fixed(b, value, self.scale * other.scale * 2**shift, math.ceil(full / 2**shift))

    def with_room_for(self, count: int) -> Fixed:
        """Convert to int32, on a scale coarse enough to add up `count` elements."""
        return self.at(self.scale * max(self.bound * count / (2**31 - 1 - count), 1.0))

    def sum(self, axes: tuple[int, ...]) -> Fixed:
        """Sum over axes in int32. The axes stay, with size 1."""
        count = math.prod(self.value.type.max_shape[axis] for axis in axes)
        terms = self.with_room_for(count)
        return Fixed(self.b, self.b.sum(terms.value, axes=axes), terms.scale, terms.bound * count)
