"""Rewrites of quantized operators into nnlib's kernels, whose tensors all have one type."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value, ops
from lowerdeck.passes import Replacement, rewrite
from lowerdeck.passes.integer import Fixed, as_signed, quant_of, quantized_rewrite, typed
from lowerdeck_hifi import fixed_point, operators
from lowerdeck_hifi.axes import reduction_for_nnlib
from lowerdeck_hifi.conversions import stored_as
from lowerdeck_hifi.fixed_point import split_scale, split_scales

# Past these an int32 could overflow inside the kernel.
_LONGEST_SOFTMAX = 4095
_MOST_TERMS = {torch.int8: 2**23, torch.int16: 2**16 - 1}

_LARGEST_SUM = {torch.int8: 2**31 - 1, torch.uint8: 2**31 - 1, torch.int16: 2**47 - 1}
"""What the accumulator of a matrix product or a convolution holds, by the type of its data."""

_SOFTMAX_RESULT = Quantization(torch.int16, 2.0**-16, -(2**15))
_WITH_ACTIVATION = (
    operators.scaled_conv,
    operators.scaled_linear,
    operators.scaled_add,
    operators.scaled_mul,
)


def _forms(*values: Value, takes_uint8: bool = False) -> list[Quantization]:
    """A quantization of each value, all in the one type that a kernel is to work in."""
    quants = list(map(quant_of, values))
    if any(quant.dtype == torch.int16 for quant in quants):
        return list(map(_symmetric_int16, quants))
    if takes_uint8 and all(quant.dtype == torch.uint8 for quant in quants):
        return quants
    return list(map(as_signed, quants))


def _symmetric_int16(quant: Quantization) -> Quantization:
    if quant.dtype != torch.int16:
        return Quantization(torch.int16, quant.scale / 128)
    return Quantization(torch.int16, quant.scale * (1 + abs(quant.zero_point) / 2**15))


def _operands(b: Builder, node: Node, forms: Sequence[Quantization]) -> list[Value]:
    return [stored_as(b, x, form) for x, form in zip(node.inputs, forms[:-1], strict=False)]


def _result(b: Builder, node: Node, integers: Value, form: Quantization) -> Value:
    return b.convert(typed(b, integers, form), node.output.quant)


def _has_one_scale_each(node: Node) -> bool:
    return all(x.quant and x.quant.is_per_tensor for x in node.inputs)


def _narrow_and_wide(forms: Sequence[Quantization]) -> list[Sequence[Quantization]]:
    """The forms, and then the same in 16 bits, whose kernels have room for far larger sums."""
    return [forms] if forms[0].dtype == torch.int16 else [forms, list(map(_symmetric_int16, forms))]


def _largest_step(form: Quantization) -> int:
    """The farthest that a stored integer lies from the zero point."""
    return max(abs(limit - form.zero_point) for limit in form.limits)


def _largest_sum(weight: Value, x: Quantization, offsets: torch.Tensor) -> float:
    """A bound on a layer's sums. The weights are read only if their count leaves it in doubt."""
    assert weight.data is not None
    rough = weight.data[0].numel() * 255 * _largest_step(x) + float(offsets.abs().max())
    if rough <= _LARGEST_SUM[x.dtype]:
        return rough
    sizes = (weight.data.int() - quant_of(weight).zero_point).abs().flatten(1).sum(1)
    return float((sizes * _largest_step(x) + offsets.abs()).max())


@quantized_rewrite(ops.conv, ops.linear)
def layer_by_kernel(b: Builder, node: Node) -> Replacement:
    source, weight, bias = node.inputs
    if not (weight.is_constant and weight.quant and bias.data is not None and bias.quant):
        return None
    forms = _forms(source, node.output, takes_uint8=weight.dtype == torch.uint8)
    for x, y in _narrow_and_wide(forms):
        weight_form = weight.quant if x.dtype == torch.uint8 else as_signed(weight.quant)
        if weight_form.zero_point and x.dtype != torch.uint8:
            return None
        steps = (weight_form.scales.double() * x.scale).expand(bias.data.shape)
        offsets = (bias.data.double() * bias.quant.scales.double() / steps).round()
        if _largest_sum(weight, x, offsets) > _LARGEST_SUM[x.dtype]:
            continue
        integers = b.apply(
            operators.scaled_conv if node.op is ops.conv else operators.scaled_linear,
            stored_as(b, source, x),
            stored_as(b, weight, weight_form),
            b.constant(offsets, torch.int64 if x.dtype == torch.int16 else torch.int32),
            *map(b.constant, split_scales(steps / y.scale)),
            zero_points=(x.zero_point, weight_form.zero_point, y.zero_point),
            low=y.limits[0],
            high=y.limits[1],
            **vars(node.attrs),
        )
        return _result(b, node, integers, y)
    return None


@quantized_rewrite(ops.matmul)
def matmul_by_kernel(b: Builder, node: Node) -> Replacement:
    if not _has_one_scale_each(node):
        return None
    depth = node.inputs[0].type.max_shape[-1]
    for forms in _narrow_and_wide(_forms(*node.inputs, node.output, takes_uint8=True)):
        left, right, y = forms
        if depth * _largest_step(left) * _largest_step(right) > _LARGEST_SUM[y.dtype]:
            continue
        integers = b.apply(
            operators.scaled_matmul,
            *_operands(b, node, forms),
            transpose_b=node.attrs.transpose_b,
            zero_points=[form.zero_point for form in forms],
            scale=split_scale(left.scale * right.scale / y.scale),
        )
        return _result(b, node, integers, y)
    return None


@quantized_rewrite(ops.add, ops.sub, ops.mul)
def arithmetic_by_kernel(b: Builder, node: Node) -> Replacement:
    if not _has_one_scale_each(node):
        return None
    forms = left, right, y = _forms(*node.inputs, node.output)
    attrs = {"zero_points": [form.zero_point for form in forms]}
    attrs |= dict(zip(("low", "high"), y.limits, strict=True))  # type: ignore[arg-type]
    if node.op is ops.mul:
        scale = split_scale(left.scale * right.scale / y.scale)
        product = b.apply(operators.scaled_mul, *_operands(b, node, forms), scale=scale, **attrs)
        return _result(b, node, product, y)
    common = 2 * max(left.scale, right.scale)
    back = common / 2 ** operators.ADDITION_SHIFTS[y.dtype] / y.scale
    # The kernel only scales down.
    if back >= 1:
        return None
    total = b.apply(
        operators.scaled_add,
        *_operands(b, node, forms),
        sign=1 if node.op is ops.add else -1,
        scales=[split_scale(each) for each in (left.scale / common, right.scale / common, back)],
        **attrs,
    )
    return _result(b, node, total, y)


@quantized_rewrite(ops.sum, ops.mean)
def sum_by_kernel(b: Builder, node: Node) -> Replacement:
    """Axes that cannot be brought into nnlib's limits are summed in int32 by our own C."""
    (source,), axes = node.inputs, node.attrs.axes
    count = math.prod(source.type.max_shape[axis] for axis in axes)
    share = 1 / count if node.op is ops.mean else 1.0
    x, y = _forms(source, node.output)
    fitted = reduction_for_nnlib(source.type.max_shape, axes)
    if not fitted or count > _MOST_TERMS[x.dtype]:
        return Fixed.of(b, source).sum(axes).times(share).to(quant_of(node.output))
    scale = split_scale(x.scale * share / y.scale)
    total = b.apply(
        operators.scaled_sum,
        b.reshape(stored_as(b, source, x), fitted[0]),
        axes=fitted[1],
        zero_points=(x.zero_point, y.zero_point),
        # nnlib takes a scale of exactly 1 for a copy, and then forgets the zero points.
        scale=(2**31 - 1, 0) if scale == split_scale(1.0) else scale,
    )
    return _result(b, node, b.reshape(total, node.output.shape), y)


@quantized_rewrite(ops.avg_pool)
def avg_pool_by_kernel(b: Builder, node: Node) -> Replacement:
    """The kernel knows no scales, so the mean is rounded to the input's steps."""
    form = as_signed(quant_of(node.inputs[0]))
    x = stored_as(b, node.inputs[0], form)
    return _result(b, node, b.integer_avg_pool(x, zero_point=0, **vars(node.attrs)), form)


@quantized_rewrite(ops.softmax)
def softmax_by_kernel(b: Builder, node: Node) -> Replacement:
    """nnlib's 8-bit result has a fixed step of 1/256, too coarse for long rows. So it gives 16."""
    form = as_signed(quant_of(node.inputs[0]))
    parameters = fixed_point.softmax_parameters(form.scale)
    is_short = node.output.type.max_shape[-1] <= _LONGEST_SOFTMAX
    if form.dtype != torch.int8 or not parameters or not is_short:
        return None
    x = stored_as(b, node.inputs[0], form)
    shares = b.apply(operators.scaled_softmax, x, parameters=parameters)
    return _result(b, node, shares, _SOFTMAX_RESULT)


@quantized_rewrite(ops.max_pool, ops.maximum, ops.minimum, ops.clamp)
def select_among_stored(b: Builder, node: Node) -> Replacement:
    """On one scale, the stored integers are in the order of the real numbers."""
    quant, attrs = quant_of(node.output), vars(node.attrs)
    operands = [stored_as(b, x, quant) for x in node.inputs]
    if node.op is ops.clamp:
        limits = [-math.inf if attrs["low"] is None else attrs["low"]]
        limits += [math.inf if attrs["high"] is None else attrs["high"]]
        low, high = quant.quantize(torch.tensor(limits, dtype=torch.float32)).tolist()
        if (low, high) == quant.limits:
            return typed(b, operands[0], quant)
        attrs = {"low": low, "high": high}
    return typed(b, b.apply(node.op, *operands, **attrs), quant)


@rewrite(ops.clamp)
def fuse_activation(b: Builder, node: Node) -> Replacement:
    """Usually saturation does a ReLU's work. Where not, all but the uint8 kernels take limits."""
    x = node.inputs[0].before_reshapes()
    inner = x.made_by(*_WITH_ACTIVATION)
    if not inner or not x.only_user or x.dtype == torch.uint8:
        return None
    low, high = max(inner.attrs.low, node.attrs.low), min(inner.attrs.high, node.attrs.high)
    b.inherit(inner)
    if low >= high:
        return None
    return b.reshape(b.like(inner, *inner.inputs, low=low, high=high), node.output.shape)
