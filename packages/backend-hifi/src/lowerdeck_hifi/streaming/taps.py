"""Rewrites of convolutions that have few outputs, as those of a streaming model do."""

import math

import torch

from lowerdeck.backend import align
from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite

_SMALL_COPY = 1 << 14
"""A copy of this many elements is worth making to save any output."""
_MOST_WASTE = 1.125
"""A larger copy is made along one axis, if phases would compute this many outputs for each kept."""


def _as_pointwise(b: Builder, node: Node, x: Value) -> Value:
    """Compute a convolution as a 1x1 one, on an input that holds its windows one after another."""
    _, weight, bias = node.inputs
    space, depth = node.output.rank - 2, math.prod(weight.type.max_shape[1:])
    ones = [1] * space
    windows = b.reshape(x, (*node.output.shape[:-1], depth))
    filters = b.reshape(weight, (weight.shape[0], *ones, depth))
    return b.like(
        node, windows, filters, bias, stride=ones, padding=[(0, 0)] * space, dilation=ones
    )


@rewrite(ops.conv)
def single_window_as_pointwise(b: Builder, node: Node) -> Replacement:
    """Rewrite a `conv` whose one window is its whole input as a 1x1 one, which needs no scratch."""
    (x, weight, _), attrs = node.inputs, node.attrs
    window = weight.shape[1:-1]
    is_single = x.shape[1:-1] == window and not any(map(any, attrs.padding))
    is_plain = attrs.groups == 1 and weight.is_constant and x.type.is_static
    return _as_pointwise(b, node, x) if is_single and is_plain and set(window) != {1} else None


@rewrite(ops.conv)
def dilated_by_gathering(b: Builder, node: Node) -> Replacement:
    """Rewrite a dilated `conv` that has few outputs, or a stride, as an undilated one on a copy of
    each output's taps. Its phases would compute outputs that are then dropped.
    """
    (x, weight, bias), attrs = node.inputs, node.attrs
    if x.rank != 4 or not x.type.is_static or not weight.type.is_static:
        return None
    stride, padding, dilation = list(attrs.stride), list(attrs.padding), list(attrs.dilation)
    window, counts = weight.type.max_shape[1:3], node.output.type.max_shape[1:3]
    dilated = [axis for axis in (0, 1) if window[axis] > 1 and dilation[axis] > 1]
    gathered = []
    for axis in dilated:
        count, taps = counts[axis], window[axis]
        waste = align((count - 1) * stride[axis] + 1, dilation[axis]) / count
        copied = x.type.max_elements // x.type.max_shape[axis + 1] * count * taps
        is_small = copied <= max(_SMALL_COPY, node.inputs[0].type.max_elements)
        if waste > (1 if is_small else _MOST_WASTE if len(dilated) == 1 else math.inf):
            starts = torch.arange(count)[:, None] * stride[axis]
            indices = b.constant((starts + torch.arange(taps) * dilation[axis]).flatten().int())
            x = b.take(b.pad_axis(x, axis + 1, *padding[axis]), indices, axis=axis + 1)
            stride[axis], padding[axis], dilation[axis] = taps, (0, 0), 1
            gathered.append(axis)
    if not gathered:
        return None
    is_signal = gathered == [1] and window[0] == x.shape[1] == counts[0] == 1
    if is_signal and attrs.groups == 1 and weight.is_constant and padding[0] == (0, 0):
        return _as_pointwise(b, node, x)
    return b.like(node, x, weight, bias, stride=stride, padding=padding, dilation=dilation)
