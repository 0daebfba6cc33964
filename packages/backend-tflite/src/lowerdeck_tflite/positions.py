"""Keeps `argmax` and `argmin` off floats on Micro, since Vela would reject the whole file."""

import math

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, rewrite

_LARGEST = torch.finfo(torch.float32).max
_LONGEST_AXIS = 1 << 24
"""Float32 holds every position up to this one."""


@rewrite(ops.argmax, ops.argmin)
def position_without_float_kernel(b: Builder, node: Node) -> Replacement:
    """Search the int8 data behind a float tensor, or else take the least position of its peak."""
    (x,), (axis,) = node.inputs, node.attrs.axes
    length = x.type.max_shape[axis]
    if x.dtype != torch.float32 or not x.type.is_static or length > _LONGEST_AXIS:
        return None
    if (source := x.made_by(ops.dequantize)) and source.inputs[0].dtype == torch.int8:
        return b.like(node, source.inputs[0])
    # The kernel's maximum is never below the least finite number.
    signed = b.maximum(x if node.op is ops.argmax else b.neg(x), -_LARGEST)
    positions = torch.arange(float(length)).reshape(length, *[1] * (x.rank - 1 - axis))
    is_lower = b.less(signed, b.amax(signed, axes=[axis]))
    first = b.amin(b.where(is_lower, math.inf, b.constant(positions)), axes=[axis])
    return b.cast(b.cast(first, torch.int32), torch.int64)
