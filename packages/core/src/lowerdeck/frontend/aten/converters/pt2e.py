"""The quantize and dequantize operators of a model that PT2E has already quantized.

Such a model is imported as a float graph. A Q/DQ pair becomes one `fake_quantize` node, which
records the scale, and quantized weights are dequantized.
"""

from typing import Any

import torch

from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless
from lowerdeck.ir import Node, Quantization, Value, ops, with_size

_NAMESPACE = "quantized_decomposed"
_DYNAMIC = Quantization(torch.int8, is_dynamic=True)


def _producer(value: object, name: str) -> Node | None:
    """Return the node that produces `value`, if it calls the PT2E operator with this name."""
    node = value.made_by(ops.aten) if isinstance(value, Value) else None
    return node if node and str(node.attrs.overload).startswith(f"{_NAMESPACE}.{name}") else None


def _dequantized(
    b: CallBuilder, x: Value, scale: Value | float, zero_point: Value | int | None
) -> Value:
    return b.mul(b.sub(b.promote(x), b.promote(zero_point or 0)), b.promote(scale))


@converts(f"{_NAMESPACE}::dequantize_per_tensor")
def dequantize_per_tensor(
    b: CallBuilder,
    x: Value,
    scale: Any,
    zero_point: Any,
    low: int,
    high: int,
    dtype: torch.dtype,
    **_: Any,
) -> Value:
    quantized = _producer(x, "quantize_per_tensor")
    if not quantized:
        return _dequantized(b, x, scale, zero_point)
    unquantized = quantized.inputs[0]
    decline_unless(unquantized.dtype == b.result.dtype == torch.float32)
    if _producer(scale, "choose_qparams"):
        return b.fake_quantize(unquantized, to=_DYNAMIC)
    arguments = dict(quantized.attrs.arguments)
    decline_unless((arguments["scale"], arguments["zero_point"]) == (scale, zero_point))
    quant = Quantization(dtype, scale, zero_point)
    # A symmetric scheme excludes only the lowest integer, which is not worth a clamp.
    if low > quant.limits[0] + 1 or high < quant.limits[1]:
        unquantized = b.clamp(unquantized, (low - zero_point) * scale, (high - zero_point) * scale)
    return b.fake_quantize(unquantized, to=quant)


def _along(b: CallBuilder, vector: Value, x: Value, axis: int) -> Value:
    """Reshape a vector of per-channel parameters so that it broadcasts along an axis of `x`."""
    return b.promote(
        b.reshape(vector, with_size((1,) * x.rank, axis % x.rank, vector.shape[0])), torch.float32
    )


@converts(f"{_NAMESPACE}::quantize_per_channel")
def quantize_per_channel(
    b: CallBuilder,
    x: Value,
    scales: Value,
    zero_points: Value,
    axis: int,
    low: int,
    high: int,
    dtype: torch.dtype,
) -> Value:
    steps = b.round(b.mul(b.cast(x, torch.float32), b.div(1.0, _along(b, scales, x, axis))))
    return b.cast(b.clamp(b.add(steps, _along(b, zero_points, x, axis)), low, high), dtype)


@converts(f"{_NAMESPACE}::dequantize_per_channel")
def dequantize_per_channel(
    b: CallBuilder,
    x: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    *_: Any,
    **__: Any,
) -> Value:
    return _dequantized(
        b, x, _along(b, scales, x, axis), zero_points and _along(b, zero_points, x, axis)
    )
