"""Rewrites of the layers that the NPU lacks. They apply in float, before calibration."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.passes import Replacement, crop_or_pad, rewrite
from lowerdeck_ethosu.rules import LARGEST_STRIDE

_UNPADDED = ((0, 0), (0, 0))


def _is_float_image(x: Value) -> bool:
    return x.rank == 4 and x.dtype == torch.float32 and x.type.is_static


@rewrite(ops.conv, ops.avg_pool)
def depthwise_on_gathered_windows(b: Builder, node: Node) -> Replacement:
    """Remove a stride above 3 from an average pool or a depthwise convolution, by copying each
    window into a row of its own.
    """
    (x, *parameters), attrs = node.inputs, vars(node.attrs)
    if not _is_float_image(x) or max(attrs["stride"]) <= LARGEST_STRIDE:
        return None
    if node.op is ops.conv and attrs["groups"] == 1:
        return None
    window = parameters[0].type.max_shape[1:3] if parameters else attrs["window"]
    rows, taps = _windows(b, node, window), math.prod(window)
    geometry = {"stride": (1, 1), "padding": _UNPADDED}
    if node.op is ops.avg_pool:
        means = b.reshape(b.avg_pool(rows, window=(1, taps), **geometry), node.output.shape)
        is_padded = any(map(any, attrs["padding"]))
        return b.mul(means, b.constant(1 / unpadded_fractions(node))) if is_padded else means
    weight, bias = parameters
    filters = b.reshape(weight, (weight.shape[0], 1, taps, weight.shape[3]))
    sums = b.like(node, rows, filters, bias, dilation=(1, 1), **geometry)
    return b.reshape(sums, node.output.shape)


def unpadded_fractions(pool: Node) -> torch.Tensor:
    """Return the fraction of each window of an average pool that is not padding."""
    inside, attrs = torch.ones(1, *pool.inputs[0].type.max_shape[1:3], 1), vars(pool.attrs)
    padded = ops.pad.reference(inside, padding=[(0, 0), *attrs["padding"], (0, 0)], value=0)
    shares: torch.Tensor = ops.avg_pool.reference(padded, **attrs | {"padding": _UNPADDED})
    return shares


def _windows(b: Builder, node: Node, window: tuple[int, ...]) -> Value:
    """Gather a node's windows from its input, in the shape [1, windows, taps, channels]."""
    x, attrs = node.inputs[0], vars(node.attrs)
    batch, height, width, _ = node.output.type.max_shape
    for axis in (2, 1):
        taps, stride, count = window[axis - 1], attrs["stride"][axis - 1], (height, width)[axis - 1]
        dilation = attrs.get("dilation", (1, 1))[axis - 1]
        reach = (taps - 1) * dilation + 1
        stride = stride if count > 1 else reach
        spanned = math.ceil(reach / stride)
        x = b.pad_axis(x, axis, attrs["padding"][axis - 1][0], 0)
        x = crop_or_pad(b, x, axis, (count - 1 + spanned) * stride, 0)
        blocks = b.reshape(x, with_size(x.shape, axis, count - 1 + spanned, stride))
        parts = (b.narrow(blocks, axis, first, count) for first in range(spanned))
        x = b.narrow(b.concat(*parts, axis=axis + 1), axis + 1, 0, taps, dilation)
    channels = x.shape[-1]
    strips = b.reshape(x, (batch * height, window[0], width, window[1] * channels))
    return b.reshape(
        b.swap_axes(strips, 1, 2), (1, batch * height * width, math.prod(window), channels)
    )
