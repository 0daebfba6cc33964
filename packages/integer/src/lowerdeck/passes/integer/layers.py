"""Quantized convolutions, matrix products, pools and resizing."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement
from lowerdeck.passes.integer.fixed import (
    ROOM,
    Fixed,
    as_quantized,
    as_signed,
    quant_of,
    quantized_rewrite,
    rescale,
    stored_integers,
)

_LARGEST_SUMMED_SIDE = 64
_MOST_POOL_PARTS = 9
_ACCUMULATOR_LIMITS = {torch.int8: 2**31 - 1, torch.int16: 2**47 - 1}
"""The largest sum of products, by the type of the data."""
_POINTWISE = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}


def _narrow(b: Builder, x: Value, dtype: torch.dtype | None = None) -> Fixed:
    """Convert a value to int8 or symmetric int16, the types that sums of products take."""
    fixed, dtype = Fixed.of(b, x), dtype or as_signed(quant_of(x)).dtype
    if fixed.value.dtype == dtype:
        return fixed
    return fixed.at(fixed.scale * fixed.bound / torch.iinfo(dtype).max, dtype)


def _weights(b: Builder, weight: Value) -> tuple[Value, torch.Tensor, int]:
    """Return a layer's weights as int8 values, their scales and their zero point."""
    quant = quant_of(weight)
    if quant.is_per_tensor:
        narrow = _narrow(b, weight, torch.int8)
        return narrow.value, torch.tensor([narrow.scale], dtype=torch.float64), narrow.zero_point
    values = stored_integers(b, weight)
    if quant.dtype == torch.uint8:
        values = rescale(b, values, 1.0, torch.int8, input_zero_point=128)
    return values, quant.scales.double(), as_signed(quant).zero_point


def _bias(bias: Value, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a bias as integers on the accumulator's scales."""
    assert bias.data is not None
    exact = bias.data.double()
    if bias.quant:
        if bias.dtype == dtype and torch.allclose(bias.quant.scales.double(), scales, atol=0):
            return bias.data
        exact = (exact - bias.quant.zero_point) * bias.quant.scales.double()
    limit = 2.0 ** (46 if dtype == torch.int64 else 30)
    return (exact / scales).round().clamp(-limit, limit).to(dtype)


def _may_overflow(
    x: Fixed, weights: Value, zero_point: int, bias: Value, scales: torch.Tensor
) -> bool:
    """Return whether some int8 input can overflow a layer's int32 accumulator."""
    room = _ACCUMULATOR_LIMITS[torch.int8] - float(_bias(bias, scales, torch.int32).abs().max())
    if math.prod(weights.type.max_shape[1:]) * x.bound * (128 + abs(zero_point)) <= room:
        return False
    if weights.data is None:
        return True
    sizes = (weights.data.short() - zero_point).abs().flatten(1).sum(1)
    return float(sizes.max()) * x.bound > room


def _requantized(
    b: Builder, sums: Value, scales: torch.Tensor, bound: float, result: Quantization
) -> Value:
    """Requantize accumulators that have a scale for each channel."""
    signed = as_signed(result)
    if signed.zero_point and signed.dtype != torch.int8:
        steps = rescale(b, sums, scales / signed.scale, torch.int32)
        return Fixed(b, steps, signed.scale, ROOM).to(result)
    # A larger factor would change nothing, since at this one every non-zero input saturates.
    factors = (scales / signed.scale).clamp(max=2.0**signed.width)
    if sums.dtype == torch.int32 and bound * factors.max() > ROOM:
        limits = (ROOM / factors - 1).clamp(max=2**31 - 1).int()
        sums = b.minimum(b.maximum(sums, b.constant(-limits)), b.constant(limits))
    narrow = rescale(b, sums, factors, signed.dtype, output_zero_point=signed.zero_point)
    return Fixed.of(b, as_quantized(b, narrow, signed)).to(result)


@quantized_rewrite(ops.conv, ops.conv_transpose, ops.linear)
def layer_on_integers(b: Builder, node: Node) -> Replacement:
    """Compute a convolution or `linear` as exact integer sums, and a per-channel `rescale`."""
    source, weight, bias = node.inputs
    if not bias.is_constant or not weight.quant or weight.quant.axis or weight.quant.block:
        return None
    x, (values, weight_scales, weight_zero_point) = _narrow(b, source), _weights(b, weight)
    geometry, scales = vars(node.attrs), weight_scales * x.scale
    if x.value.dtype == torch.int8 and _may_overflow(x, values, weight_zero_point, bias, scales):
        # As int16 on the same scale, the data is summed in 48 bits.
        x = x.at(x.scale, torch.int16)
    data = x.value
    if node.op is ops.linear:
        data = b.with_rank(b.flatten(data, 0, data.rank - 1), 4)
        values, geometry = b.reshape(values, (values.shape[0], 1, 1, values.shape[1])), _POINTWISE
    offsets = _bias(bias, scales, ops.SUM_TYPES[data.dtype])
    sums = b.apply(
        ops.integer_conv_transpose if node.op is ops.conv_transpose else ops.integer_conv,
        data,
        values,
        b.constant(offsets),
        zero_point=x.zero_point,
        weight_zero_point=weight_zero_point,
        **geometry,
    )
    taps = math.prod(values.type.max_shape[1:])
    bound = taps * x.bound * (128 + abs(weight_zero_point)) + float(offsets.abs().max())
    result = _requantized(b, sums, scales, bound, quant_of(node.output))
    return b.reshape(result, node.output.shape)


@quantized_rewrite(ops.matmul)
def matmul_on_integers(b: Builder, node: Node) -> Replacement:
    """Compute a matrix product as exact integer sums, split where they could overflow."""
    if not all(x.quant for x in node.inputs):
        return None
    dtype = torch.int16 if any(x.dtype == torch.int16 for x in node.inputs) else torch.int8
    left, right = (_narrow(b, x, dtype) for x in node.inputs)
    columns = right.value
    if node.attrs.transpose_b:
        columns = b.swap_axes(columns, columns.rank - 2, columns.rank - 1)
    depth, largest = left.value.type.max_shape[-1], left.bound * right.bound
    longest = int(_ACCUMULATOR_LIMITS[dtype] // largest)

    def part(start: int) -> Fixed:
        count = min(longest, depth - start)
        sums = b.integer_matmul(
            b.narrow(left.value, left.value.rank - 1, start, count),
            b.narrow(columns, columns.rank - 2, start, count),
            left_zero_point=left.zero_point,
            right_zero_point=right.zero_point,
        )
        return Fixed(b, sums, left.scale * right.scale, count * largest)

    parts = map(part, range(0, max(depth, 1), longest))
    return functools.reduce(operator.add, parts).to(quant_of(node.output))


def convolve(x: Fixed, weights: torch.Tensor, **geometry: Any) -> Fixed:
    """Convolve int8 or int16 data with constant int8 weights, giving the exact sums.

    `geometry` overrides the attributes of a pointwise convolution. On some targets only a
    `rescale` can read the sums.
    """
    b = x.b
    sums = b.integer_conv(
        x.value,
        b.constant(weights, torch.int8),
        b.constant(torch.zeros(len(weights)), ops.SUM_TYPES[x.value.dtype]),
        zero_point=x.zero_point,
        weight_zero_point=0,
        **_POINTWISE | geometry,
    )
    return Fixed(b, sums, x.scale, x.bound * int(weights.abs().flatten(1).sum(1).max()))


def window_sums(x: Fixed, window: tuple[int, ...], stride: tuple[int, ...]) -> Fixed | None:
    """Sum each window by a depthwise convolution with ones, faster on an NPU than a reduction.

    Return None for int32 data, and for a window so large that the ones would bloat the file.
    """
    if max(window) > _LARGEST_SUMMED_SIDE or x.value.dtype not in ops.SUM_TYPES:
        return None
    channels = x.value.type.max_shape[-1]
    ones = torch.ones(channels, *window, 1, dtype=torch.int8)
    return convolve(x, ones, stride=stride, groups=channels)


class _Run(NamedTuple):
    """Adjacent windows along one axis that have the same size inside the input."""

    start: int
    length: int
    """The number of the input's positions that the windows span."""
    window: int
    stride: int


def _runs_of_windows(
    size: int, count: int, window: int, stride: int, padding: tuple[int, int]
) -> list[_Run]:
    """Split an axis's `count` windows into the whole ones, and each one that padding cuts short."""
    starts = range(-padding[0], count * stride - padding[0], stride)
    whole = [start for start in starts if 0 <= start <= size - window]

    def cut_short(start: int) -> _Run:
        length = min(start + window, size) - max(start, 0)
        return _Run(max(start, 0), length, length, 1)

    # Positions that no window reaches are left for the pool to skip, which saves a slice.
    stop = min(whole[-1] + window + stride - 1, size) if whole else 0
    return [
        *(cut_short(start) for start in starts if start < 0),
        *([_Run(whole[0], stop - whole[0], window, stride)] if whole else []),
        *(cut_short(start) for start in starts if start >= 0 and start + window > size),
    ]


def _pool_by_parts(
    x: Fixed, runs: Sequence[Sequence[_Run]], result: Quantization, chosen: Sequence[_Run] = ()
) -> Value:
    """Pool each combination of the axes' runs, and join them. `chosen` has the first axes' runs."""
    b, axis = x.b, len(chosen) + 1
    if len(chosen) == len(runs):
        window = tuple(run.window for run in chosen)
        sums = window_sums(x, window, tuple(run.stride for run in chosen))
        assert sums
        return sums.times(1 / math.prod(window)).to(result)
    parts = [
        _pool_by_parts(
            x.with_value(b.narrow(x.value, axis, run.start, run.length)),
            runs,
            result,
            [*chosen, run],
        )
        for run in runs[len(chosen)]
    ]
    return b.concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


@quantized_rewrite(ops.avg_pool)
def avg_pool_on_integers(b: Builder, node: Node) -> Replacement:
    """Compute an average pool from exact integer sums.

    Windows that padding cuts short are pooled apart from the others. If that takes too many parts,
    the mean is rounded to the input's scale, which is refined to 16 bits for a far finer result.
    """
    x, attrs = _narrow(b, node.inputs[0]), node.attrs
    sizes, counts = x.value.type.max_shape[1:-1], node.output.type.max_shape[1:-1]
    runs = list(map(_runs_of_windows, sizes, counts, attrs.window, attrs.stride, attrs.padding))
    if max(attrs.window) <= _LARGEST_SUMMED_SIDE and math.prod(map(len, runs)) <= _MOST_POOL_PARTS:
        return _pool_by_parts(x, runs, quant_of(node.output))
    if x.value.dtype == torch.int8 and 2 * quant_of(node.output).scale < x.scale:
        x = x.at(x.scale / 128, torch.int16)
    # The pool adds up in int32, so a very large window needs a coarser scale.
    excess = x.bound * math.prod(attrs.window) / 2**30
    x = x.at(x.scale * excess, x.value.dtype) if excess > 2 else x
    means = b.integer_avg_pool(x.value, zero_point=x.zero_point, **vars(node.attrs))
    return x.with_value(means).to(quant_of(node.output))


@quantized_rewrite(ops.resize_bilinear)
def resize_on_integers(b: Builder, node: Node) -> Replacement:
    """Compute a resize as exact weighted sums, and subtract the zero point afterwards."""
    x = _narrow(b, node.inputs[0])
    gain = ops.resize_gain(x.value.type.max_shape[1:3], node.attrs.size, node.attrs.align_corners)
    sums = b.integer_resize(x.value, **vars(node.attrs))
    if x.zero_point:
        sums = b.sub(sums, x.zero_point * gain)
    exact = replace(x, value=sums, scale=x.scale / gain, bound=x.bound * gain, zero_point=0)
    return exact.to(quant_of(node.output))
