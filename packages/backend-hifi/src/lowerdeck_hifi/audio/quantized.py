"""Rewrites of quantized Fourier transforms as integer ones, which need no FPU."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Quantization, Value
from lowerdeck.passes import Replacement
from lowerdeck.passes.integer import as_quantized, quant_of, quantized_rewrite
from lowerdeck_hifi.audio import fixed_point, operators, plan
from lowerdeck_hifi.conversions import stored_as
from lowerdeck_hifi.quantized import symmetric_int16

_GAIN_BUDGET = 0.99 * 2**31
"""The largest sum of the gains of one frame's samples. No bin can then pass 2^30."""
_LARGEST_LEVEL = 2**62


def _data(constant: Value) -> torch.Tensor:
    data = constant.real_data
    assert data is not None
    return data.double()


def _scaling(factor: float) -> tuple[int, int, int]:
    """Return the first shift, the multiplier and the second shift that multiply by `factor`."""
    # The first shift leaves 15 bits more than the result has, which 32 bits can hold.
    first = min(max(-math.frexp(factor)[1] - 14, 0), 62)
    mantissa, exponent = math.frexp(min(max(factor * 2.0**first, 2.0**-30), 2.0**16))
    return first, min(round(mantissa * 2**31), 2**31 - 1), 31 - exponent


def _log_scaling(unit: float, log: Sequence[float], result: Quantization) -> list[int] | None:
    """Return the `scaling` for the logarithm of levels that count in `unit`s, or None if its floor
    or its offset is above the level of any signal.
    """
    floor, offset, factor = log
    if max(floor, offset) / unit >= _LARGEST_LEVEL:
        return None
    floor, steps = max(floor, 0.0), 2**fixed_point.LOG_BITS
    least = result.quantize(factor * torch.tensor([floor + offset]).log())
    return [
        *_scaling(factor * math.log(2) / steps / result.scale),
        *(round(floor / unit), round(offset / unit), round(math.log2(unit) * steps), int(least)),
    ]


def _result(b: Builder, node: Node, integers: Value) -> Value:
    quant = quant_of(node.output)
    return b.convert(as_quantized(b, integers, symmetric_int16(quant)), quant)


@quantized_rewrite(operators.stft)
def stft_in_integers(b: Builder, node: Node) -> Replacement:
    """Rewrite an `stft` as `integer_stft`. Only its result is rounded to 16 bits."""
    (signals, window, *bands), attrs = node.inputs, node.attrs
    x, y = symmetric_int16(quant_of(signals)), symmetric_int16(quant_of(node.output))
    doubling = plan.doubling(operators.Framing(*attrs.framing).length)
    gain = _GAIN_BUDGET / (float(_data(window).abs().sum()) or 1.0)
    operands = [b.constant((_data(window) * gain / doubling).round(), torch.int32)]
    # What one step of the kernel's words stands for, as they become bins, levels and bands.
    unit = x.scale * 2**fixed_point.GAIN_BITS / gain
    if attrs.result != "complex":
        is_power, weight = attrs.result == "power", float(2**fixed_point.GAIN_BITS)
        unit = unit**2 * 2**fixed_point.POWER_SHIFT if is_power else unit / fixed_point.CORDIC_GAIN
        if bands:
            weights, spans = _data(bands[0]), bands[1]
            sums = (each.abs().sum() for each in weights.split(_data(spans)[:, 1].long().tolist()))
            weight /= float(max(sums)) or 1.0
            operands += [b.constant((weights * weight).round(), torch.int32), spans]
        unit /= weight
    scaling = _log_scaling(unit, attrs.log, y) if attrs.log else _scaling(unit / y.scale)
    if not scaling:
        return None
    settings = vars(attrs) | {"log": bool(attrs.log), "scaling": scaling}
    integers = b.apply(operators.integer_stft, stored_as(b, signals, x), *operands, **settings)
    return _result(b, node, integers)


@quantized_rewrite(operators.fft)
def fft_in_integers(b: Builder, node: Node) -> Replacement:
    """Rewrite an `fft` as `integer_fft`, with both parts of its input on one scale."""
    quants = (symmetric_int16(quant_of(part)) for part in node.inputs)
    x, y = max(quants, key=lambda each: each.scale), symmetric_int16(quant_of(node.output))
    gain = int(_GAIN_BUDGET / (2 * node.attrs.length))
    unit = x.scale * node.attrs.gain * 2**fixed_point.GAIN_BITS / gain
    settings = vars(node.attrs) | {"gain": gain, "scaling": _scaling(unit / y.scale)}
    parts = (stored_as(b, part, x) for part in node.inputs)
    return _result(b, node, b.apply(operators.integer_fft, *parts, **settings))
