"""This backend's own operators.

The quantized ones work on plain integers exactly as nnlib's kernels do, so the interpreter can
compute the self-test's expected output without a C compiler. Among their attributes, `zero_points`
lists the operands' and then the result's, never negated. `low` and `high` are the limits of a fused
activation, and `rounds_once` is nnlib's SINGLE_ROUNDING.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowerdeck.ir import Op, TensorType, Trait, operator, ops
from lowerdeck_hifi import curves, fixed_point
from lowerdeck_hifi.fixed_point import Scale

ADDITION_SHIFTS = {torch.int8: 20, torch.int16: 15}
"""The bits by which `scaled_add` shifts each term up before scaling it, to keep its fraction."""

_WEIGHTS_AT_ONCE = 1 << 18
_GEOMETRY = ("stride", "padding", "dilation", "groups", "transpose_b", "axes")


def _shaped_like(float_op: Op, operand_count: int) -> Callable[..., TensorType]:
    """Return a type rule that gives a float operator's shape, in the first operand's dtype."""

    def infer(*operands: TensorType, **attrs: Any) -> TensorType:
        floats = (TensorType(torch.float32, x.shape) for x in operands[:operand_count])
        result = float_op.infer(
            *floats, **{name: attrs[name] for name in _GEOMETRY if name in attrs}
        )
        assert isinstance(result, TensorType)
        return operands[0].with_shape(result.shape)

    return infer


def _converted_type(x: TensorType, *, dtype: torch.dtype, **attrs: Any) -> TensorType:
    return TensorType(dtype, x.shape)


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _scaled_sums(
    sums: Tensor, dtype: torch.dtype, scale: Sequence[Any], rounds_once: bool
) -> Tensor:
    if dtype == torch.int16:
        return fixed_point.scale_48_bits(sums.long(), scale[0], scale[1])
    return fixed_point.scale(sums.long(), scale[0], scale[1], rounds_once)


def _layer(
    float_op: Op,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *scales: Tensor,
    zero_points: Sequence[int],
    low: int,
    high: int,
    rounds_once: bool = False,
    **geometry: Any,
) -> Tensor:
    """Compute a quantized `conv` or `linear`, which `float_op` names, as nnlib does."""
    # Float64 holds every sum exactly. It takes eight times a weight's memory, so a large layer is
    # computed a few channels at a time.
    data, is_grouped = x.double() - zero_points[0], geometry.get("groups", 1) > 1
    count = len(weight) if is_grouped else max(_WEIGHTS_AT_ONCE // weight[0].numel(), 1)
    sums = None
    for start in range(0, len(weight), count):
        part = slice(start, start + count)
        rows = weight[part].double().sub_(zero_points[1])
        block = float_op.reference(data, rows, bias[part].double(), **geometry)
        # Keeping each block instead would pin the freed rows around it in the heap.
        sums = block.new_empty(*block.shape[:-1], len(weight)) if sums is None else sums
        sums[..., part] = block
    assert sums is not None
    steps = _scaled_sums(sums, x.dtype, scales, rounds_once)
    return (steps + zero_points[2]).clamp(low, high).to(x.dtype)


@operator(_shaped_like(ops.conv, 3), steps_per_element=ops.conv.steps_per_element)
def scaled_conv(*operands: Tensor, **attrs: Any) -> Tensor:
    """Quantized `conv`, with its activation.

    The operands are those of `conv`, and a multiplier and a shift for each channel.
    """
    return _layer(ops.conv, *operands, **attrs)


@operator(_shaped_like(ops.linear, 3), steps_per_element=ops.linear.steps_per_element)
def scaled_linear(*operands: Tensor, **attrs: Any) -> Tensor:
    """Quantized `linear`, with its activation."""
    return _layer(ops.linear, *operands, **attrs)


@operator(_shaped_like(ops.matmul, 2), steps_per_element=ops.matmul.steps_per_element)
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_b: bool,
    zero_points: Sequence[int],
    scale: Scale,
    rounds_once: bool = False,
) -> Tensor:
    """Quantized `matmul`."""
    operands = a.double() - zero_points[0], b.double() - zero_points[1]
    sums = ops.matmul.reference(*operands, transpose_b=transpose_b)
    return _saturated(_scaled_sums(sums, a.dtype, scale, rounds_once) + zero_points[2], a.dtype)


@operator(_shaped_like(ops.add, 2), Trait.ELEMENTWISE)
def scaled_add(
    *terms: Tensor,
    sign: int,
    zero_points: Sequence[int],
    scales: Sequence[Scale],
    low: int,
    high: int,
    rounds_once: bool = False,
) -> Tensor:
    """Quantized `add` or `sub`, with its activation."""
    a, b = (
        fixed_point.scale((x.long() - zero) << ADDITION_SHIFTS[x.dtype], *scale, rounds_once)
        for x, zero, scale in zip(terms, zero_points, scales, strict=False)
    )
    steps = fixed_point.scale(a + sign * b, *scales[2], rounds_once)
    return (steps + zero_points[2]).clamp(low, high).to(terms[0].dtype)


@operator(_shaped_like(ops.mul, 2), Trait.ELEMENTWISE)
def scaled_mul(
    a: Tensor,
    b: Tensor,
    *,
    zero_points: Sequence[int],
    scale: Scale,
    low: int,
    high: int,
    rounds_once: bool = False,
) -> Tensor:
    """Quantized `mul`, with its activation."""
    product = (a.long() - zero_points[0]) * (b.long() - zero_points[1])
    steps = fixed_point.scale(product, *scale, rounds_once)
    return (steps + zero_points[2]).clamp(low, high).to(a.dtype)


@operator(_shaped_like(ops.sum, 1), steps_per_element=ops.sum.steps_per_element)
def scaled_sum(
    x: Tensor,
    *,
    axes: Sequence[int],
    zero_points: Sequence[int],
    scale: Scale,
    rounds_once: bool = False,
) -> Tensor:
    """Quantized `sum` or `mean`."""
    sums = (x.long() - zero_points[0]).sum(tuple(axes), keepdim=True)
    return _saturated(fixed_point.scale(sums, *scale, rounds_once) + zero_points[1], x.dtype)


@operator(lambda x, parameters: TensorType(torch.int16, x.shape))
def scaled_softmax(x: Tensor, *, parameters: Sequence[int]) -> Tensor:
    """`softmax` of int8, with an int16 result."""
    return _saturated(fixed_point.softmax(x.long(), *parameters) - 2**15, torch.int16)


def _first_type(x: TensorType, *rest: TensorType, **attrs: Any) -> TensorType:
    return x


@operator(_first_type)
def int16_softmax(x: Tensor, *, scale: Scale, rounds_once: bool = False) -> Tensor:
    """`softmax` of int16, with a result in Q0.15."""
    return curves.softmax(x.long(), scale, rounds_once).short()


@operator(_first_type, Trait.ELEMENTWISE)
def int16_sigmoid(x: Tensor, *, shift: int) -> Tensor:
    """`sigmoid` of int16 whose scale is 2^(shift - 12), with a result in Q0.15."""
    return curves.sigmoid(x.long(), shift).short()


@operator(_first_type, Trait.ELEMENTWISE)
def int16_tanh(x: Tensor, *, shift: int) -> Tensor:
    """`tanh` of int16 whose scale is 2^(shift - 12), with a result in Q0.15."""
    return curves.tanh(x.long(), shift).short()


@operator(_first_type, Trait.ELEMENTWISE)
def update_cell(
    cell: Tensor,
    forget_gate: Tensor,
    candidate: Tensor,
    input_gate: Tensor,
    *,
    shift: int,
    rounds_once: bool = False,
) -> Tensor:
    """An LSTM's next cell state, `forget_gate * cell + input_gate * candidate`, in int16.

    The other operands are in Q0.15, and 2^shift converts their product to the cell's scale.
    """
    kept, added = (
        _saturated(fixed_point.scale(a.long() * b, 1 << 30, bits + 1, rounds_once), torch.int16)
        for a, b, bits in ((cell, forget_gate, -15), (candidate, input_gate, shift))
    )
    return _saturated(kept.long() + added, torch.int16)


@operator(_converted_type)
def requantize(
    x: Tensor,
    *,
    dtype: torch.dtype,
    zero_points: Sequence[int],
    scale: Scale,
    rounds_once: bool = False,
) -> Tensor:
    """Convert quantized integers to another scale or width."""
    steps = fixed_point.scale(x.long() - zero_points[0], *scale, rounds_once)
    return _saturated(steps + zero_points[1], dtype)


@operator(_converted_type)
def quantize_floats(x: Tensor, *, dtype: torch.dtype, scale: float, zero_point: int) -> Tensor:
    """Quantize floats, with ties away from zero."""
    exact = (x * float(np.float32(1) / np.float32(scale))).double().nan_to_num(0.0)
    return _saturated((exact.abs() + 0.5).floor().copysign(exact) + zero_point, dtype)


ROUNDING = (
    scaled_conv,
    scaled_linear,
    scaled_matmul,
    scaled_add,
    scaled_mul,
    scaled_sum,
    int16_softmax,
    update_cell,
    requantize,
)
"""The operators that take `rounds_once`."""
