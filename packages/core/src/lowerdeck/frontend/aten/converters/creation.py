"""Operators that create a tensor from sizes and numbers alone."""

from typing import Any

import torch

from lowerdeck.frontend.aten.registry import CallBuilder, converts
from lowerdeck.ir import Value
from lowerdeck.ir.builder import Operand


@converts("zeros", "zeros_like", "new_zeros", "zero")
@converts(
    "empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"
)
def zeros(b: CallBuilder, *args: Any, **options: Any) -> Value:
    return full(b, 0)


@converts("ones", "ones_like", "new_ones")
def ones(b: CallBuilder, *args: Any, **options: Any) -> Value:
    return full(b, 1)


@converts("full", "full_like", "new_full", "scalar_tensor")
def full(b: CallBuilder, *args: Any, **options: Any) -> Value:
    return b.full(b.result.shape, args[-1], b.result.dtype)


@converts("arange.start_step")
def arange_by_step(
    b: CallBuilder, start: Operand, end: Operand, step: Operand, **options: Any
) -> Value:
    indices = b.iota(size=b.result.shape[0])
    is_fractional = any(
        isinstance(number, float) or (isinstance(number, Value) and number.dtype.is_floating_point)
        for number in (start, step)
    )
    # PyTorch computes the elements in 64 bits, whatever their type.
    dtype = torch.float64 if is_fractional and b.result.dtype.is_floating_point else torch.int64
    return b.promote(
        b.add(b.mul(b.cast(indices, dtype), b.promote(step, dtype)), b.promote(start, dtype))
    )


@converts("arange.start")
def arange_from(b: CallBuilder, start: Operand, end: Operand, **options: Any) -> Value:
    return arange_by_step(b, start, end, 1)


@converts("arange.default")
def arange(b: CallBuilder, end: Operand, **options: Any) -> Value:
    return arange_by_step(b, 0, end, 1)


@converts("prims::iota")
def iota(b: CallBuilder, length: Operand, start: Operand, step: Operand, **options: Any) -> Value:
    return arange_by_step(b, start, length, step)
