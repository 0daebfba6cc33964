"""Exact integer operators, which implement quantized ones on targets without floats.

Their tensors are plain integers, and zero points are attributes. A sum of products is int32 for
int8 data. For int16 data it is int64, of which a target must keep 48 bits.
"""

import functools
import math
from typing import Any

import torch

from lowerdeck.ir.op import Op, Trait, define, operator, require
from lowerdeck.ir.ops import elementwise, layers, spatial
from lowerdeck.ir.types import TensorType

SUM_TYPES = {torch.int8: torch.int32, torch.int16: torch.int64}
"""The type of a sum of products, by the type of the data."""
TABLE_FRACTION_BITS = 7
"""An int16 table has an entry every 2^7 inputs, and its results have 7 fraction bits."""


def _rounded_shift(x: torch.Tensor, shift: torch.Tensor | int) -> torch.Tensor:
    """Divide by a power of two, rounding halves up."""
    return (x + ((torch.ones_like(x) << shift) >> 1)) >> shift


def _rescale_type(
    x: TensorType, multipliers: TensorType, shifts: TensorType, *, dtype: torch.dtype, **_: int
) -> TensorType:
    require(
        multipliers.shape == shifts.shape in ((1,), x.shape[-1:]),
        "there must be one scale, or one for each channel",
    )
    multiplier_type = torch.int16 if x.dtype == torch.int64 else torch.int32
    require(multipliers.dtype == multiplier_type, "the multipliers have the wrong type")
    return TensorType(dtype, x.shape)


@operator(_rescale_type)
def rescale(
    x: torch.Tensor,
    multipliers: torch.Tensor,
    shifts: torch.Tensor,
    *,
    dtype: torch.dtype,
    input_zero_point: int,
    output_zero_point: int,
) -> torch.Tensor:
    """Multiply integers by multiplier / 2^shift, round halves up, and saturate.

    There is one scale, or one for each index of the last axis.
    """
    product = (x.long() - input_zero_point) * multipliers.long()
    result = _rounded_shift(product, shifts.long()) + output_zero_point
    return result.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype).reshape(x.shape)


def _table_type(x: TensorType, entries: TensorType) -> TensorType:
    is_int8 = x.dtype == torch.int8
    require(x.dtype in SUM_TYPES, "the input is neither int8 nor int16")
    require(
        entries == x.with_shape([256 if is_int8 else 513]), "the table has the wrong type or length"
    )
    return x if is_int8 else TensorType(torch.int32, x.shape)


@operator(_table_type)
def table(x: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
    """Look up int8 in 256 entries, or interpolate int16 in 513 to an int32 with 7 fraction bits."""
    position = x.long() - torch.iinfo(x.dtype).min
    if x.dtype == torch.int8:
        return entries[position]
    spacing = 1 << TABLE_FRACTION_BITS
    below, above = (entries[position // spacing + side].long() for side in (0, 1))
    return (below * spacing + (above - below) * (position % spacing)).int()


def _on_int32(name: str, summary: str, reference: Any) -> Op:
    def infer(*operands: TensorType, **attrs: int) -> TensorType:
        require(all(x.dtype == torch.int32 for x in operands), "an operand is not int32")
        return operands[0].with_shape(elementwise.broadcast_shapes(*(x.shape for x in operands)))

    @functools.wraps(reference)
    def narrowed(*operands: torch.Tensor, **attrs: int) -> Any:
        return reference(*torch.broadcast_tensors(*(x.long() for x in operands)), **attrs).int()

    return define(name, summary, infer, narrowed, Trait.ELEMENTWISE)


leading_zeros = _on_int32(
    "leading_zeros",
    "Count the zero bits above the highest one of an int32.",
    lambda x: 32 - torch.frexp((x & 0xFFFFFFFF).double())[1],
)
shift_left = _on_int32("shift_left", "Shift int32 left by 0 to 31 bits.", lambda x, n: x << n)
shift_right = _on_int32(
    "shift_right", "Shift int32 right by 0 to 31 bits, with halves rounded up.", _rounded_shift
)
mul_shift = _on_int32(
    "mul_shift",
    "The 64-bit product of int32s, shifted right with halves rounded up.",
    lambda x, y, shift: _rounded_shift(x * y, shift),
)


def _sum_type(float_op: Op, x: TensorType, *others: TensorType, **attrs: Any) -> TensorType:
    """Return the result type of a sum of products: the float operator's shape, in `SUM_TYPES`."""
    require(x.dtype in SUM_TYPES, "the data is neither int8 nor int16")
    geometry = {name: value for name, value in attrs.items() if not name.endswith("zero_point")}
    result = float_op.infer(*(TensorType(torch.float64, t.shape) for t in (x, *others)), **geometry)
    assert isinstance(result, TensorType)
    return TensorType(SUM_TYPES[x.dtype], result.shape)


def _integer_layer(float_op: Op, summary: str) -> Op:
    def reference(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        *,
        zero_point: int,
        weight_zero_point: int,
        **geometry: Any,
    ) -> Any:
        # Float64 holds every sum of 48 bits exactly.
        operands = x.double() - zero_point, weight.double() - weight_zero_point, bias.double()
        return float_op.reference(*operands, **geometry).to(SUM_TYPES[x.dtype])

    def infer(*operands: TensorType, **attrs: Any) -> TensorType:
        return _sum_type(float_op, *operands, **attrs)

    return define(
        f"integer_{float_op.name}",
        summary,
        infer,
        reference,
        Trait.NONE,
        float_op.steps_per_element,
    )


integer_conv = _integer_layer(
    spatial.conv,
    "`conv` of int8 or int16 data and int8 weights, after subtracting their zero points.",
)
integer_conv_transpose = _integer_layer(
    spatial.conv_transpose,
    "`conv_transpose` of int8 or int16 data and int8 weights, after subtracting their zero points.",
)


@operator(
    lambda a, b, **attrs: _sum_type(layers.matmul, a, b, transpose_b=False),
    steps_per_element=layers.matmul.steps_per_element,
)
def integer_matmul(
    a: torch.Tensor, b: torch.Tensor, *, left_zero_point: int, right_zero_point: int
) -> torch.Tensor:
    """`matmul` of int8 or int16 operands, after subtracting their zero points."""
    product = (a.double() - left_zero_point) @ (b.double() - right_zero_point)
    return product.to(SUM_TYPES[a.dtype])


@operator(
    lambda x, **attrs: x.with_shape(_sum_type(spatial.avg_pool, x, **attrs).shape),
    steps_per_element=spatial.avg_pool.steps_per_element,
)
def integer_avg_pool(x: torch.Tensor, *, zero_point: int, **geometry: Any) -> torch.Tensor:
    """`avg_pool` of int8 or int16, with halves rounded away from the zero point."""
    mean: torch.Tensor = spatial.avg_pool.reference(x.double() - zero_point, **geometry)
    return ((mean * (1 + 2**-40)).round() + zero_point).to(x.dtype)


def resize_gain(old: tuple[int, ...], size: tuple[int, ...], align_corners: bool) -> int:
    """Return the factor that `integer_resize` multiplies by to make all of its weights integers."""
    pairs = zip(old, size, strict=True)
    return math.prod(spatial.sampling(*pair, align_corners)[0] for pair in pairs)


@operator(
    lambda x, **attrs: _sum_type(spatial.resize_bilinear, x, **attrs),
    steps_per_element=spatial.resize_bilinear.steps_per_element,
)
def integer_resize(x: torch.Tensor, *, size: tuple[int, ...], align_corners: bool) -> Any:
    """`resize_bilinear` of int8 or int16, times the common denominator of its weights."""
    resized = spatial.resize_bilinear.reference(x.double(), size=size, align_corners=align_corners)
    return (resized * resize_gain(x.shape[1:3], size, align_corners)).round().to(SUM_TYPES[x.dtype])


@operator(lambda x: TensorType(torch.int32, x.shape))
def high_word(x: torch.Tensor) -> torch.Tensor:
    """The upper 32 bits of an int64, whose lower 32 bits a cast to int32 gives."""
    return (x >> 32).int()


@operator(lambda low, high: TensorType(torch.int64, low.shape))
def join_words(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """The int64 whose lower and upper 32 bits are two int32s of one shape."""
    return (high.long() << 32) | (low.long() & 0xFFFFFFFF)
