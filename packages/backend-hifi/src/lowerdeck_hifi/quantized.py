"""Rewrites of quantized operators as nnlib's kernels, each of which works in one integer type."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer import Fixed, as_quantized, as_signed, quant_of, quantized_rewrite
from lowerdeck_hifi import curves, fixed_point, operators
from lowerdeck_hifi.axes import reduction_for_nnlib
from lowerdeck_hifi.conversions import stored_as
from lowerdeck_hifi.fixed_point import split_scale, split_scales
from lowerdeck_hifi.lowerings.windows import is_grouped

# With more terms than these, an int32 could overflow inside nnlib's softmax or mean.
_LONGEST_SOFTMAX = 4095
_MOST_TERMS = {torch.int8: 2**23, torch.int16: 2**16 - 1}

_LARGEST_SUM = {torch.int8: 2**31 - 1, torch.uint8: 2**31 - 1, torch.int16: 2**47 - 1}
"""The largest sum that a matrix product or a convolution can accumulate, by its data's type."""

_SOFTMAX_RESULT = Quantization(torch.int16, 2.0**-16, -(2**15))
_LEAST_POWER = 2.0**-14
"""What nnlib's 16-bit softmax gives a score that is 10 or more below the largest, in place of 0."""
_HARMLESS_SHARE = 2.0**-10
_WITH_ACTIVATION = (
    operators.scaled_conv,
    operators.scaled_linear,
    operators.scaled_add,
    operators.scaled_mul,
)


def _kernel_quants(*values: Value, takes_uint8: bool = False) -> list[Quantization]:
    """Return a quantization for each value, all in the one integer type that a kernel will use."""
    quants = list(map(quant_of, values))
    if any(quant.dtype == torch.int16 for quant in quants):
        return list(map(symmetric_int16, quants))
    if takes_uint8 and all(quant.dtype == torch.uint8 for quant in quants):
        return quants
    return list(map(as_signed, quants))


def symmetric_int16(quant: Quantization) -> Quantization:
    """Return an int16 quantization with zero point 0 that covers the range of another."""
    if quant.dtype != torch.int16:
        return Quantization(torch.int16, quant.scale / 128)
    return Quantization(torch.int16, quant.scale * (1 + abs(quant.zero_point) / 2**15))


def _operands(b: Builder, node: Node, quants: Sequence[Quantization]) -> list[Value]:
    return [stored_as(b, x, quant) for x, quant in zip(node.inputs, quants[:-1], strict=False)]


def _result(b: Builder, node: Node, integers: Value, quant: Quantization) -> Value:
    """Convert a kernel's result, integers quantized by `quant`, to the node's output type."""
    return b.convert(as_quantized(b, integers, quant), node.output.quant)


def _has_one_scale_each(node: Node) -> bool:
    return all(x.quant and x.quant.is_per_tensor for x in node.inputs)


def _with_int16_alternative(quants: Sequence[Quantization]) -> list[Sequence[Quantization]]:
    """Return the quantizations to try: these, then int16 ones, which allow far larger sums."""
    if quants[0].dtype == torch.int16:
        return [quants]
    return [quants, list(map(symmetric_int16, quants))]


def _largest_magnitude(quant: Quantization) -> int:
    return max(abs(limit - quant.zero_point) for limit in quant.limits)


def _largest_sum(weight: Value, x: Quantization, offsets: torch.Tensor) -> float:
    """Return a bound on a layer's sums. The weights are read only if a rough bound is too large."""
    assert weight.data is not None
    rough = weight.data[0].numel() * 255 * _largest_magnitude(x) + float(offsets.abs().max())
    if rough <= _LARGEST_SUM[x.dtype]:
        return rough
    zero = quant_of(weight).zero_point
    sizes = torch.stack([(row.int() - zero).abs().sum() for row in weight.data])
    return float((sizes * _largest_magnitude(x) + offsets.abs()).max())


@quantized_rewrite(ops.conv, ops.linear)
def layer_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a `conv` or `linear` as `scaled_conv` or `scaled_linear`, in 16 bits if an 8-bit
    kernel could overflow.
    """
    source, weight, bias = node.inputs
    if not (weight.is_constant and weight.quant and bias.data is not None and bias.quant):
        return None
    takes_uint8 = weight.dtype == torch.uint8 and not is_grouped(node)
    quants = _kernel_quants(source, node.output, takes_uint8=takes_uint8)
    for x, y in _with_int16_alternative(quants):
        weight_quant = weight.quant if x.dtype == torch.uint8 else as_signed(weight.quant)
        if weight_quant.zero_point and x.dtype != torch.uint8:
            return None
        sum_scales = (weight_quant.scales.double() * x.scale).expand(bias.data.shape)
        offsets = (bias.data.double() * bias.quant.scales.double() / sum_scales).round()
        if _largest_sum(weight, x, offsets) > _LARGEST_SUM[x.dtype]:
            continue
        integers = b.apply(
            operators.scaled_conv if node.op is ops.conv else operators.scaled_linear,
            stored_as(b, source, x),
            stored_as(b, weight, weight_quant),
            b.constant(offsets, torch.int64 if x.dtype == torch.int16 else torch.int32),
            *map(b.constant, split_scales(sum_scales / y.scale)),
            zero_points=(x.zero_point, weight_quant.zero_point, y.zero_point),
            low=y.limits[0],
            high=y.limits[1],
            **vars(node.attrs),
        )
        return _result(b, node, integers, y)
    return None


@quantized_rewrite(ops.matmul)
def matmul_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a `matmul` as `scaled_matmul`, in 16 bits if an 8-bit kernel could overflow."""
    if not _has_one_scale_each(node):
        return None
    depth = node.inputs[0].type.max_shape[-1]
    preferred = _kernel_quants(*node.inputs, node.output, takes_uint8=True)
    for quants in _with_int16_alternative(preferred):
        left, right, y = quants
        if depth * _largest_magnitude(left) * _largest_magnitude(right) > _LARGEST_SUM[y.dtype]:
            continue
        integers = b.apply(
            operators.scaled_matmul,
            *_operands(b, node, quants),
            transpose_b=node.attrs.transpose_b,
            zero_points=[quant.zero_point for quant in quants],
            scale=split_scale(left.scale * right.scale / y.scale),
        )
        return _result(b, node, integers, y)
    return None


@quantized_rewrite(ops.add, ops.sub, ops.mul)
def arithmetic_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite an `add` or `sub` as `scaled_add`, and a `mul` as `scaled_mul`."""
    if not _has_one_scale_each(node):
        return None
    quants = left, right, y = _kernel_quants(*node.inputs, node.output)
    zero_points, (low, high) = [quant.zero_point for quant in quants], y.limits
    attrs = {"zero_points": zero_points, "low": low, "high": high}
    if node.op is ops.mul:
        scale = split_scale(left.scale * right.scale / y.scale)
        product = b.apply(operators.scaled_mul, *_operands(b, node, quants), scale=scale, **attrs)
        return _result(b, node, product, y)
    # Both terms are converted to one scale, and their sum to that of the result.
    common = 2 * max(left.scale, right.scale)
    to_result = common / 2 ** operators.ADDITION_SHIFTS[y.dtype] / y.scale
    # The kernel only scales down.
    if to_result >= 1:
        return None
    total = b.apply(
        operators.scaled_add,
        *_operands(b, node, quants),
        sign=1 if node.op is ops.add else -1,
        scales=[*map(split_scale, (left.scale / common, right.scale / common, to_result))],
        **attrs,
    )
    return _result(b, node, total, y)


@quantized_rewrite(ops.sum, ops.mean)
def sum_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a `sum` or `mean` as `scaled_sum`, or past nnlib's limits as an int32 `sum`."""
    (source,), axes = node.inputs, node.attrs.axes
    count = math.prod(source.type.max_shape[axis] for axis in axes)
    share = 1 / count if node.op is ops.mean else 1.0
    x, y = _kernel_quants(source, node.output)
    fitted = reduction_for_nnlib(source.type.max_shape, axes)
    if not fitted or count > _MOST_TERMS[x.dtype]:
        return Fixed.of(b, source).sum(axes).times(share).to(quant_of(node.output))
    scale = split_scale(x.scale * share / y.scale)
    total = b.apply(
        operators.scaled_sum,
        b.reshape(stored_as(b, source, x), fitted[0]),
        axes=fitted[1],
        zero_points=(x.zero_point, y.zero_point),
        # nnlib treats a scale of exactly 1 as a copy, and then ignores the zero points.
        scale=(2**31 - 1, 0) if scale == split_scale(1.0) else scale,
    )
    return _result(b, node, b.reshape(total, node.output.shape), y)


@quantized_rewrite(ops.avg_pool)
def avg_pool_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite an `avg_pool` as `integer_avg_pool`. The kernel takes no scales, so the mean is
    rounded to the input's scale.
    """
    quant = as_signed(quant_of(node.inputs[0]))
    x = stored_as(b, node.inputs[0], quant)
    return _result(b, node, b.integer_avg_pool(x, zero_point=0, **vars(node.attrs)), quant)


@quantized_rewrite(ops.softmax)
def softmax_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite an 8-bit `softmax` as `scaled_softmax`, which gives 16 bits, since the fixed scale of
    nnlib's 8-bit result, 1/256, is too coarse for long rows.
    """
    quant = as_signed(quant_of(node.inputs[0]))
    parameters = fixed_point.softmax_parameters(quant.scale)
    is_short = node.output.type.max_shape[-1] <= _LONGEST_SOFTMAX
    if quant.dtype != torch.int8 or not parameters or not is_short:
        return None
    x = stored_as(b, node.inputs[0], quant)
    probabilities = b.apply(operators.scaled_softmax, x, parameters=parameters)
    return _result(b, node, probabilities, _SOFTMAX_RESULT)


@quantized_rewrite(ops.softmax)
def int16_softmax_by_kernel(b: Builder, node: Node) -> Replacement:
    """Rewrite a 16-bit `softmax` as `int16_softmax`, unless the scores that its table is too short
    for, such as masked ones, could together take a noticeable share.
    """
    x, y, length = quant_of(node.inputs[0]), quant_of(node.output), node.output.type.max_shape[-1]
    factor = x.scale / curves.EXPONENT_SCALE
    is_short = length * _LEAST_POWER <= max(y.scale, _HARMLESS_SHARE)
    # A scaled difference must fit in 32 bits.
    if x.dtype != torch.int16 or not is_short or factor >= 2**14:
        return None
    scores = stored_as(b, node.inputs[0], x)
    probabilities = b.apply(operators.int16_softmax, scores, scale=split_scale(factor))
    return _result(b, node, probabilities, Quantization(torch.int16, curves.RESULT_SCALE))


@quantized_rewrite(ops.max_pool, ops.maximum, ops.minimum, ops.clamp)
def select_among_stored(b: Builder, node: Node) -> Replacement:
    """Apply a maximum, minimum or clamp to the stored integers, which under one quantization are in
    the same order as the numbers that they represent.
    """
    quant, attrs = quant_of(node.output), vars(node.attrs)
    operands = [stored_as(b, x, quant) for x in node.inputs]
    if node.op is ops.clamp:
        limits = [-math.inf if attrs["low"] is None else attrs["low"]]
        limits += [math.inf if attrs["high"] is None else attrs["high"]]
        low, high = quant.quantize(torch.tensor(limits, dtype=torch.float32)).tolist()
        if (low, high) == quant.limits:
            return as_quantized(b, operands[0], quant)
        attrs = {"low": low, "high": high}
    return as_quantized(b, b.apply(node.op, *operands, **attrs), quant)


@rewrite(ops.clamp)
def fuse_activation(b: Builder, node: Node) -> Replacement:
    """Fuse a `clamp` into the limits of the kernel before it, which all but the uint8 ones take.

    A ReLU usually needs no limits, since saturating to the result's range does its work.
    """
    x = node.inputs[0].before_reshapes()
    inner = x.made_by(*_WITH_ACTIVATION)
    if not inner or not x.only_user or x.dtype == torch.uint8:
        return None
    low, high = max(inner.attrs.low, node.attrs.low), min(inner.attrs.high, node.attrs.high)
    b.inherit(inner)
    if low >= high:
        return None
    return b.reshape(b.like(inner, *inner.inputs, low=low, high=high), node.output.shape)
