"""Conversions between integers and booleans."""

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import Node, ops
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_tosa.api import TYPES, Tensor, Type


@lowering(ops.cast, note="A cast to a narrower type wraps around, as in PyTorch.")
def cast(out: NpuEmitter, node: Node) -> None:
    source, result = node.inputs[0].dtype, node.output.dtype
    x = out.tensor(node.inputs[0])
    if source == result:
        out.bind(node.output, x)
    elif Type.BOOL in (x.type, out.stored(TYPES[result])):
        out.result(node, "CAST", x)
    elif result == torch.bool:
        out.bind(node.output, _is_not_zero(out, out.converted(x, Type.INT32)))
    elif x.type == TYPES[result]:
        out.bind(node.output, x)
    elif result.itemsize < source.itemsize:
        out.bind(node.output, _wrapped(out, out.converted(x, Type.INT32), result))
    else:
        x = out.converted(x, Type.INT16, is_unsigned=True) if source == torch.uint8 else x
        out.bind(node.output, out.converted(x, TYPES[result]))


def _is_not_zero(out: NpuEmitter, x: Tensor) -> Tensor:
    sign = out.elementwise("MAXIMUM", out.elementwise("MINIMUM", x, 1), -1)
    return out.converted(out.elementwise("ABS", sign), Type.BOOL)


def _wrapped(out: NpuEmitter, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Narrow an int32 to `dtype` by keeping its low bits. The NPU's own CAST would saturate."""
    bits = 8 * dtype.itemsize
    shift = out.scalar(bits, Type.INT32, len(x.shape))
    periods = out.operator("ARITHMETIC_RIGHT_SHIFT", [x, shift], x.shape, rounds=True)
    # Subtract in two halves, since the whole amount may be 2^31.
    half = out.elementwise("MUL", periods, 1 << bits - 1)
    rest = out.elementwise("SUB", out.elementwise("SUB", x, half), half)
    return out.converted(rest, TYPES[dtype])
