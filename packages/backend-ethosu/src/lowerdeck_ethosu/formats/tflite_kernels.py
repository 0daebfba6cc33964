"""The CPU kernels of a `.tflite`: TensorFlow Lite Micro's own, and conversions for the NPU."""

import numpy as np
import torch

from lowerdeck.backend import Fallback, LoweringTable, lowering, support_rule
from lowerdeck.ir import Node, TensorType, Value, ops
from lowerdeck.passes import fits, value_range
from lowerdeck.tflite import MICRO, MICRO_KERNELS, Emitter, Tensor
from lowerdeck_ethosu import cpu_cost

_MOST_AXES = 4
"""Micro's elementwise kernels broadcast a number over at most this many axes."""


@support_rule
def quantizes_floats(node: Node) -> str | None:
    """The conversion is from float32 to int8 or int16, with one scale for the whole tensor."""
    (x,), quant = node.inputs, node.output.quant
    is_simple = quant and quant.is_per_tensor and quant.dtype in (torch.int8, torch.int16)
    return None if is_simple and x.dtype == torch.float32 else f"it is to {node.output.type}"


@lowering(
    ops.quantize,
    rules=[quantizes_floats],
    note="The floats are first rounded to whole steps, as the other formats round them.",
)
def quantize(out: Emitter, node: Node) -> None:
    """Quantize with the same bits as ExecuTorch's kernel and our C.

    Those multiply by the scale's reciprocal and round ties to even. `QUANTIZE` divides and rounds
    ties away from zero, so it is given only floats that are whole steps already.
    """
    (source,), quant = node.inputs, node.output.quant
    assert quant
    x = out.tensor(source)
    x = x if x.type.rank <= _MOST_AXES else out.reshape(x, [x.type.max_elements])
    steps = out.elementwise("MUL", x, float(np.float32(1) / np.float32(quant.scale)))
    if source.producer:
        # The model may compute an infinity or a mask's fill value, which `QUANTIZE` would wrap.
        low, high = (float(limit - quant.zero_point) for limit in quant.limits)
        steps = out.elementwise("MINIMUM", out.elementwise("MAXIMUM", steps, low), high)
    rounded = out.elementwise("MUL", out.elementwise("ROUND", steps), quant.scale)
    out.bind(node.output, out.reshape(out.convert(rounded, quant), source.shape))


CPU = Fallback(
    LoweringTable(MICRO_KERNELS.rules, [quantize, *MICRO_KERNELS.lowerings]),
    cpu_cost.fallback_cost,
)


def npu_type(value: Value) -> TensorType:
    """Return the type in which the NPU reads or writes a value. An int64 is a pair of int32s."""
    if value.dtype == torch.int64:
        return TensorType(torch.int32, (value.type.max_elements, 2))
    return MICRO.stored(value.type)


def to_npu(out: Emitter, value: Value) -> Tensor:
    """Return a value in its `npu_type`. Micro's own kernels hold an int64 as one int32."""
    x = out.tensor(value)
    if value.dtype != torch.int64:
        return x
    low = out.reshape(x, (value.type.max_elements, 1))
    if value_range(value)[0] >= 0:
        return out.pad(low, [(0, 0), (0, 1)], 0)
    return out.apply("CONCATENATION", [low, _sign_words(out, low)], npu_type(value), axis=1)


def from_npu(out: Emitter, value: Value, result: Tensor) -> Tensor:
    """Return a result of the NPU as Micro's own kernels hold it. The call fails if it cannot be."""
    if value.dtype != torch.int64:
        return result
    column = value.type.max_elements, 1
    low = out.slice(result, (0, 0), column)
    if not fits(value, torch.int32):
        assert value.producer
        out.require(
            f"An int64 at {value.producer.origin.source} exceeds the range of int32, in which "
            f"{MICRO.name} holds it. The formats `pte` and `c` have int64.",
            out.elementwise("EQUAL", out.slice(result, (0, 1), column), _sign_words(out, low)),
        )
    return out.reshape(low, value.shape)


def _sign_words(out: Emitter, low: Tensor) -> Tensor:
    """Return the high words that extend int32s to int64s: -1 for a negative one, and else 0."""
    return out.elementwise("MAXIMUM", out.elementwise("MINIMUM", low, 0), -1)
