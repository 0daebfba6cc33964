"""Brings quantized operands of 8 and 16 bits to the one width that a kernel needs."""

from typing import Any

import torch

from lowerdeck.ir import Node, Quantization, Value
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.schema import Activation

_INT16_STEPS_PER_INT8 = 128
"""An int8 lies at most 255 steps from its zero point, so this many times that fits in int16."""


def widened(quant: Quantization) -> Quantization:
    """Return an int16 quantization that represents every number of another one exactly."""
    if quant.dtype == torch.int16:
        return quant
    return Quantization(torch.int16, quant.scale / _INT16_STEPS_PER_INT8)


def as_int16(out: Emitter, x: Value) -> Tensor:
    """Return the tensor of a quantized value, widened to int16."""
    assert x.quant
    quant = widened(x.quant)
    if (data := x.real_data) is not None:
        return out.constant(quant.quantize(data), quant=quant)
    return out.convert(out.tensor(x), quant)


def has_mixed_widths(node: Node) -> bool:
    """Return whether a node has quantized tensors of both 8 and 16 bits."""
    return len({x.dtype for x in (*node.inputs, node.output) if x.quant}) > 1


def emit_in_int16(out: Emitter, name: str, node: Node, *further: Tensor, **options: Any) -> None:
    """Compute a quantized node in int16, between the conversions that its own types need."""
    assert node.output.quant
    operands = [*(as_int16(out, x) for x in node.inputs), *further]
    type = node.output.type.quantized(widened(node.output.quant))
    out.bind(
        node.output, out.convert(out.apply(name, operands, type, **options), node.output.quant)
    )


def emit_arithmetic(out: Emitter, name: str, node: Node, **options: Any) -> None:
    """Compute a node with a kernel that can fuse an activation, whatever its operands' widths."""
    if has_mixed_widths(node):
        emit_in_int16(out, name, node, activation=Activation.NONE, **options)
    else:
        out.emit_fused(name, node, **options)
