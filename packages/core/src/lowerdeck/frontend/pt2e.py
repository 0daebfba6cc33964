"""Models that PT2E has already quantized, by calibration or by training.

They come in as float graphs. A quantize and dequantize pair becomes one `fake_quantize`, which
marks a scale, and weights are dequantized, with their scales noted by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless
from lowerdeck.frontend.stored_tensors import stored_tensor
from lowerdeck.ir import Node, Quantization, Value, ops, with_size

_NAMESPACE = "quantized_decomposed"
_DYNAMIC = Quantization(torch.int8, is_dynamic=True)


@dataclass(frozen=True)
class Prequantized:
    activations: frozenset[torch.dtype]
    """The types of the activations with fixed scales. Empty if all are quantized dynamically."""
    constants: Mapping[str, Quantization]
    """By the name of the stored tensor."""


def find_prequantized(program: ExportedProgram) -> Prequantized | None:
    """What PT2E chose for a program, if it quantized any activation."""
    stored = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    activations, constants, is_dynamic = set(), {}, False
    for node in program.graph.nodes:
        if not str(node.target).startswith(f"{_NAMESPACE}.dequantize_per_"):
            continue
        source, *arguments = node.args
        is_pair = str(source.target).startswith(f"{_NAMESPACE}.quantize_per_")
        name = stored.get((source.args[0] if is_pair else source).name)
        given: list[Any] = [
            stored_tensor(program, target)
            if isinstance(x, fx.Node) and (target := stored.get(x.name))
            else x
            for x in arguments
        ]
        if any(isinstance(x, fx.Node) for x in given):
            is_dynamic = True
        elif not name:
            activations |= {given[4]} if is_pair and "per_tensor" in str(node.target) else set()
        elif quant := _of_constant(str(node.target), *given):
            constants[name] = quant
    return Prequantized(frozenset(activations), constants) if activations or is_dynamic else None


def _of_constant(op: str, scale: Any, zero_point: Any, *rest: Any) -> Quantization | None:
    if "per_tensor" in op:
        return Quantization(rest[2], float(scale), int(zero_point))
    is_symmetric = zero_point is None or not zero_point.any()
    return (
        Quantization(rest[3]).with_scales(scale) if "per_channel." in op and is_symmetric else None
    )


def _call(value: object, name: str) -> Node | None:
    node = value.made_by(ops.aten) if isinstance(value, Value) else None
    return node if node and str(node.attrs.overload).startswith(f"{_NAMESPACE}.{name}") else None


def _scaled(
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
    quantized = _call(x, "quantize_per_tensor")
    if not quantized:
        return _scaled(b, x, scale, zero_point)
    real = quantized.inputs[0]
    decline_unless(real.dtype == b.result.dtype == torch.float32)
    if _call(scale, "choose_qparams"):
        return b.fake_quantize(real, to=_DYNAMIC)
    arguments = dict(quantized.attrs.arguments)
    decline_unless((arguments["scale"], arguments["zero_point"]) == (scale, zero_point))
    quant = Quantization(dtype, scale, zero_point)
    # Symmetric schemes leave out just the least integer, which is not worth an operator.
    if low > quant.limits[0] + 1 or high < quant.limits[1]:
        real = b.clamp(real, (low - zero_point) * scale, (high - zero_point) * scale)
    return b.fake_quantize(real, to=quant)


def _along(b: CallBuilder, vector: Value, x: Value, axis: int) -> Value:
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
    return _scaled(
        b, x, _along(b, scales, x, axis), zero_points and _along(b, zero_points, x, axis)
    )
