"""Pools and resizing, and the padding of every operator that slides a window."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.backend import finite_input, quantized_sum_is_static, support_rule
from lowerdeck.ir import Dim, Node, Quantization, Value, ops
from lowerdeck.passes import value_range
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.functions import one_width
from lowerdeck.tflite.lowerings.reductions import emit_reduction, quantized_sum_fits
from lowerdeck.tflite.lowerings.table import REAL_8, REAL_16, builtin
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.rules import gain_below
from lowerdeck.tflite.schema import Padding

_RANGE_SEARCH_DEPTH = 4
_RESIZE_PHASES = 1024
"""The int8 kernel holds the ratio of a resize with ten fraction bits."""


def _is_same(size: Dim, count: Dim, span: int, stride: int, before: int) -> bool:
    """Return whether the format's `SAME` padding gives these windows along one axis."""
    if not isinstance(size, int) or not isinstance(count, int):
        return stride == 1 and count == size and before == (span - 1) // 2
    return count == -(-size // stride) and before == max((count - 1) * stride + span - size, 0) // 2


def implicit_padding(
    node: Node, window: Sequence[int], dilation: Sequence[int] = (1, 1)
) -> Padding | None:
    """Return the format's padding that equals a node's, or None if neither does."""
    spans = [(taps - 1) * step + 1 for taps, step in zip(window, dilation, strict=True)]
    sizes, counts = node.inputs[0].shape[1:3], node.output.shape[1:3]
    befores = [before for before, _ in node.attrs.padding]
    axes = list(zip(sizes, counts, spans, node.attrs.stride, befores, strict=True))
    if all(not before and count == (n - span) // step + 1 for n, count, span, step, before in axes):
        return Padding.VALID
    return Padding.SAME if all(_is_same(*axis) for axis in axes) else None


def padded_input(
    out: Emitter, node: Node, window: Sequence[int], dilation: Sequence[int], fill: float = 0
) -> tuple[Tensor, dict[str, Any]]:
    """Return a node's input, padded unless its kernel can do that, and its window's options."""
    x, padding = out.tensor(node.inputs[0]), implicit_padding(node, window, dilation)
    if padding is None:
        x, padding = out.pad(x, [(0, 0), *node.attrs.padding, (0, 0)], fill), Padding.VALID
    stride_h, stride_w = node.attrs.stride
    return x, {"padding": padding, "stride_h": stride_h, "stride_w": stride_w}


def _is_never_negative(x: Value) -> bool:
    if x.quant:
        return x.quant.zero_point == x.quant.limits[0]
    return value_range(x, _RANGE_SEARCH_DEPTH)[0] >= 0


@support_rule
def no_dilation(node: Node) -> str | None:
    """The window has no dilation."""
    return None if set(node.attrs.dilation) == {1} else f"it is {node.attrs.dilation}"


@builtin(ops.max_pool, litert=REAL_8, micro=REAL_16, rules=[no_dilation])
def max_pool(out: Emitter, node: Node) -> None:
    # Accelerators pad only with zeros.
    fill = 0 if _is_never_negative(node.inputs[0]) else -math.inf
    x, options = padded_input(out, node, node.attrs.window, (1, 1), fill)
    window_h, window_w = node.attrs.window
    out.emit_fused("MAX_POOL_2D", node, [x], window_h=window_h, window_w=window_w, **options)


@support_rule
def padding_is_implicit(node: Node) -> str | None:
    """The pool has no padding, or the one that the format calls `SAME`."""
    is_implicit = implicit_padding(node, node.attrs.window) is not None
    return None if is_implicit else f"it is {node.attrs.padding}"


@builtin(
    ops.avg_pool,
    litert=REAL_8,
    micro=REAL_16,
    rules=[padding_is_implicit, one_width, gain_below(128), quantized_sum_fits],
)
def avg_pool(out: Emitter, node: Node) -> None:
    (source,), window, quant = node.inputs, node.attrs.window, node.output.quant
    x, options = padded_input(out, node, window, (1, 1))
    is_padded = options["padding"] is Padding.SAME
    if not is_padded and window == source.shape[1:3] and not quantized_sum_is_static.check(node):
        emit_reduction(out, "MEAN", node, [1, 2])
    elif not is_padded and quant and quant != source.quant:
        _pool_by_depthwise(out, node, options)
    else:
        type = node.output.type.quantized(source.quant)
        options |= {"window_h": window[0], "window_w": window[1]}
        out.bind(
            node.output, out.convert(out.apply("AVERAGE_POOL_2D", [x], type, **options), quant)
        )


def _pool_by_depthwise(out: Emitter, node: Node, options: dict[str, Any]) -> None:
    """Average with a filter of ones, since the pool's kernel would round to the input's scale."""
    (x,), window = node.inputs, node.attrs.window
    assert x.quant
    channels, scale = x.type.max_shape[3], 1 / math.prod(window)
    ones = torch.ones(1, *window, channels, dtype=torch.int8)
    zeros = torch.zeros(channels, dtype=torch.int32 if x.dtype == torch.int8 else torch.int64)
    weights = Quantization(torch.int8).with_scales(torch.full([channels], scale), axis=3)
    sums = Quantization(zeros.dtype).with_scales(weights.scales * x.quant.scale)
    operands = [out.tensor(x), out.constant(ones, quant=weights), out.constant(zeros, quant=sums)]
    options = options | {"depth_multiplier": 1, "dilation_h": 1, "dilation_w": 1}
    out.emit_fused("DEPTHWISE_CONV_2D", node, operands, **options)


@support_rule
def exact_quantized_ratio(node: Node) -> str | None:
    """On quantized data, the step between two samples is a multiple of 1/512."""
    if not node.output.quant:
        return None
    corners = int(node.attrs.align_corners)
    for old, new in zip(node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True):
        if (old - corners) * (_RESIZE_PHASES // 2) % ((new - corners) or 1) != 0:
            return f"it resizes {old} to {new}"
    return None


@builtin(
    ops.resize_bilinear,
    litert=REAL_8,
    micro=REAL_8,
    rules=[finite_input, exact_quantized_ratio, one_width],
)
def resize_bilinear(out: Emitter, node: Node) -> None:
    (x,), corners = node.inputs, node.attrs.align_corners
    resized = out.apply(
        "RESIZE_BILINEAR",
        [out.tensor(x), out.sizes.vector(node.attrs.size)],
        node.output.type.quantized(x.quant),
        align_corners=corners,
        half_pixel_centers=not corners,
    )
    out.bind(node.output, out.convert(resized, node.output.quant))
