"""Quantizes constants: weights, biases, and the operands of arithmetic."""

from dataclasses import replace

import torch

from lowerdeck.ir import Node, Quantization, Value, ops
from lowerdeck.passes import uniform
from lowerdeck.quantize.calibration.ranges import SMALLEST_SCALE, from_range
from lowerdeck.quantize.selection import bias_format

_PEAK_STEPS = (127.0, 127.25, 127.5, 129.0)
"""For 8-bit weights, the candidates for a row's largest weight divided by its scale."""
_OVERHANGS = (0.0, -0.8, -0.6, -0.4, -0.2, 0.2, 0.4, 0.6)
"""For narrower weights, the candidates for how many steps the extreme lies past the last level."""
_ELEMENTS_IN_CACHE = 1 << 16
_SMALLEST_GAIN = 2.0**-14
"""The least change of a stored result when a stored weight changes by 1, at the largest input."""


def weight_scales(
    weight: torch.Tensor, format: Quantization, search: bool, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a scale for each block, for each output channel, or for the whole tensor.

    With `search`, several scales are tried for each, and the one with the least error is kept.
    `importance` is the cost of a squared error in each column of a matrix, if that is known.
    """
    rows = weight.reshape(1 if format.axis is None else len(weight), -1)
    groups = rows.unflatten(1, (-1, format.block or rows.shape[1]))
    costs = None if importance is None else (importance / importance.max()).view(groups.shape[1:])
    count = max(1, _ELEMENTS_IN_CACHE // rows.shape[1])
    # A list of small results would pin the freed temporaries between them in the heap.
    scales = torch.empty(groups.shape[:2])
    for chunk, result in zip(groups.split(count), scales.split(count), strict=True):
        result.copy_(_best_scales(chunk, format, search, costs))
    return scales.flatten()


def step_limits(format: Quantization) -> tuple[int, int]:
    """Return the least and the greatest multiple of its scale that a weight may be."""
    # Kernels add two 8-bit products in 16 bits, which -128 would overflow.
    most = (1 << format.width - 1) - 1
    return -most - (format.width < 8), most


def _candidate_scales(groups: torch.Tensor, format: Quantization, search: bool) -> torch.Tensor:
    """Return the scales to try for each group of weights, stacked along a new first axis."""
    count = None if search else 1
    if format.width == 8:
        scales = groups.abs().amax(-1) / torch.tensor(_PEAK_STEPS[:count]).view(-1, 1, 1)
    else:
        # There is one more level below zero than above, so each sign has a limit of its own. A
        # negative scale would give that level to either sign, but runtimes refuse one.
        (least, most), past = step_limits(format), torch.tensor(_OVERHANGS[:count]).view(-1, 1, 1)
        scales = torch.maximum(groups.amax(-1) / (most + past), groups.amin(-1) / (least - past))
    scales.clamp_(min=SMALLEST_SCALE)
    # Block scales are kept in bfloat16, since float32 ones would enlarge the file too much.
    return scales.bfloat16().float() if format.block else scales


def _best_scales(
    groups: torch.Tensor, format: Quantization, search: bool, costs: torch.Tensor | None
) -> torch.Tensor:
    scales = _candidate_scales(groups, format, search)
    if not search:
        return scales[0]
    exact = groups / scales[..., None]
    errors = exact.round().clamp_(*step_limits(format)).sub_(exact)
    if costs is not None:
        errors *= costs.sqrt()
    elif format.width < 8:
        # The plain squared error favours clipping, which shrinks every large weight. Those errors
        # all have one direction, and so cost a model far more than rounding errors of that size.
        errors *= exact[0].abs()
    return scales.gather(0, (errors.norm(dim=-1) * scales).min(0, keepdim=True).indices)[0]


def with_scales(format: Quantization, scales: torch.Tensor) -> Quantization:
    """Complete a format with its scales. A per-tensor format takes the largest."""
    if format.axis is None:
        return replace(format, scale=float(scales.max()))
    return format.with_scales(scales)


def quantized_weight(weight: Value, quant: Quantization, is_given: bool) -> Value:
    """Quantize a weight. If PT2E gave its scales, it keeps its integers, -128 included."""
    assert weight.data is not None
    stored = quant.quantize(weight.data)
    if not quant.dtype.is_floating_point and not is_given:
        stored.clamp_(min=step_limits(quant)[0] + quant.zero_point)
    return Value.constant(stored, weight.name, quant)


def effective_bias(layer: Node, x: Quantization, y: Quantization) -> torch.Tensor:
    """Return a layer's bias, clamped to a magnitude that saturates the result for any input."""
    weight, bias = (value.data for value in layer.inputs[1:])
    assert weight is not None
    assert bias is not None
    if bias.abs().max() <= _span(y):
        return bias
    limit = weight.abs().flatten(1).sum(1) * _span(x) + _span(y)
    return bias.clamp(-limit, limit)


def least_scales(bias: torch.Tensor, x: Quantization, y: Quantization) -> torch.Tensor:
    """Return the finest weight scales at which the bias fits and a kernel can rescale the sum."""
    room = bias_format(x.dtype).limits[1] / 2
    return (bias.abs() / room).clamp(min=y.scale * _SMALLEST_GAIN / 2**x.width) / x.scale


def mean_rounding_error(layer: Node, weight: Value, means: torch.Tensor) -> torch.Tensor:
    """Return how far rounding the weights moves each output on average, for the bias to undo.

    `means` is the input's mean for each channel, or for each position and channel of an image.
    Only the latter shows how often each tap of a convolution lies on padding.
    """
    exact, rounded = layer.inputs[1].data, weight.real_data
    assert exact is not None
    assert rounded is not None
    assert rounded is not weight.data
    moves = rounded.sub_(exact)
    if means.dim() > 1 and layer.op is ops.conv:
        errors = layer.op.reference(
            means[None], moves, torch.zeros(len(exact)), **vars(layer.attrs)
        )
        return torch.mean(errors.flatten(0, -2), 0)
    groups = 1 if layer.op is ops.linear else layer.attrs.groups
    per_tap = moves.reshape(groups, len(exact) // groups, -1, exact.shape[-1])
    # Summing a single tap would copy the whole weight.
    per_input = per_tap.sum(2) if per_tap.shape[2] > 1 else per_tap.squeeze(2)
    by_channel = means.reshape(-1, means.shape[-1]).mean(0)
    return (per_input @ by_channel.reshape(groups, -1, 1)).flatten()


def quantized_bias(bias: torch.Tensor, name: str, x: Quantization, weight: Quantization) -> Value:
    """Quantize a bias on the scale of the layer's sums: the input's times the weights'."""
    quant = replace(bias_format(x.dtype), axis=weight.axis)
    quant = with_scales(quant, weight.scales * x.scale)
    return Value.constant(quant.quantize(bias), name, quant)


def quantized_operand(constant: Value, dtype: torch.dtype) -> Value:
    """Quantize a constant on its own scale. A single number is exact, and infinities saturate."""
    assert constant.data is not None
    finite = constant.data[constant.data.isfinite()]
    limit = float(finite.abs().max()) if finite.numel() else 1.0
    data = constant.data.nan_to_num().clamp(-limit, limit)
    if number := uniform(Value.constant(data)):
        middle = 0 if dtype.is_signed else 128
        quant = Quantization(
            dtype, max(abs(number) / (256**dtype.itemsize / 4), SMALLEST_SCALE), middle
        )
    else:
        low, high = map(float, data.aminmax()) if data.numel() else (0.0, 0.0)
        quant = from_range(low, high, dtype)
    return Value.constant(quant.quantize(data), constant.name, quant)


def _span(quant: Quantization) -> float:
    return float(quant.scale * 2**quant.width)
