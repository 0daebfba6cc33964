"""Lowerings of convolutions, pools and resizing, and of the reductions that pools can do."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import (
    constant_bias,
    constant_weights,
    finite_input,
    lowering,
    support_rule,
    two_dimensional,
)
from lowerdeck.ir import Dim, Node, Value, ops
from lowerdeck.passes import may_hold_nan, value_range
from lowerdeck_xnnpack import schema
from lowerdeck_xnnpack.emitter import GraphEmitter
from lowerdeck_xnnpack.lowerings.chaining import GraphTensor
from lowerdeck_xnnpack.operators import argmax_pool
from lowerdeck_xnnpack.rules import float32


def _geometry(node: Node, window: Sequence[Dim]) -> dict[str, Dim]:
    (top, bottom), (left, right) = node.attrs.padding
    fields = {
        "pad_top": top,
        "pad_right": max(right, 0),
        "pad_bottom": max(bottom, 0),
        "pad_left": left,
    }
    dilation = vars(node.attrs).get("dilation", (1, 1))
    for name, (height, width) in {
        "window": window,
        "stride": node.attrs.stride,
        "dilation": dilation,
    }.items():
        fields |= {f"{name}_height": height, f"{name}_width": width}
    return fields


@support_rule
def extends_less_than_stride(node: Node) -> str | None:
    """The output padding is less than the stride."""
    pairs = zip(node.attrs.padding, node.attrs.stride, strict=True)
    return next(
        (
            f"it adds {-after} at stride {stride}"
            for (_, after), stride in pairs
            if -after >= stride
        ),
        None,
    )


def _convolution(out: GraphEmitter, node: Node, kind: str, filters: Value, **extra: int) -> None:
    weight = node.inputs[1]
    packing = kind, node.attrs.groups, node.attrs.stride, node.attrs.dilation, node.attrs.padding
    out.node_with_clamp(
        kind,
        node.output,
        **_geometry(node, weight.shape[1:3]),
        **extra,
        group_inputs=weight.shape[3],
        group_outputs=weight.shape[0] // node.attrs.groups,
        groups=node.attrs.groups,
        **out.parameters(node, filters, packing),
    )


@lowering(ops.conv, rules=[two_dimensional, constant_weights, constant_bias])
def conv(out: GraphEmitter, node: Node) -> None:
    filters = node.inputs[1]
    assert filters.data is not None
    if node.attrs.groups > 1 and filters.shape[3] == 1:
        quant = filters.quant
        quant = replace(quant, axis=3) if quant and quant.axis == 0 else quant
        channels_last = Value.constant(filters.data.permute(3, 1, 2, 0), quant=quant)
        _convolution(out, node, "depthwise_conv", channels_last)
    else:
        _convolution(out, node, "conv", filters)


@lowering(
    ops.conv_transpose,
    rules=[two_dimensional, constant_weights, constant_bias, extends_less_than_stride],
)
def conv_transpose(out: GraphEmitter, node: Node) -> None:
    filters = node.inputs[1]
    height, width = (max(-after, 0) for _, after in node.attrs.padding)
    _convolution(out, node, "conv_transpose", filters, extra_height=height, extra_width=width)


def _is_padded(node: Node) -> bool:
    return any(map(any, node.attrs.padding))


def _needs_convolution(max_pool: Node) -> bool:
    """Return whether summing a max pool's windows takes a convolution, not an average pool."""
    return _is_padded(max_pool) or set(max_pool.attrs.dilation) != {1}


def _has_no_negatives(x: Value) -> bool:
    return value_range(x)[0] >= 0


def _nan_if_negative(x: GraphTensor) -> GraphTensor:
    """Return NaN where `x` is minus infinity or NaN, and zero where it is not negative."""
    return _nan_unless_finite(x.clamp(high=0.0))


def _nan_unless_finite(negative: GraphTensor) -> GraphTensor:
    """Given a tensor without positive numbers, return zero where it is finite, and else NaN."""
    return negative.binary("add", negative.unary("abs"))


@support_rule
def unpadded(node: Node) -> str | None:
    """The pool has no padding, since a padded one fails in ExecuTorch 1.4.1 and earlier."""
    return f"it has {node.attrs.padding}" if _is_padded(node) else None


@lowering(ops.avg_pool, rules=[unpadded])
def avg_pool(out: GraphEmitter, node: Node) -> None:
    """Lower an average pool, and restore the NaN that the node turns into -infinity on x86."""
    (source,), result, geometry = node.inputs, node.output, _geometry(node, node.attrs.window)
    x = GraphTensor.of(out, source)
    if not may_hold_nan(result):
        out.node_with_clamp("average_pool", result, **geometry, input=x.id)
        return
    plain = x.unary("average_pool", result.type, **geometry)
    if _has_no_negatives(source):
        plain.finish("add", _nan_if_negative(plain), result)
    else:
        # Only a NaN makes the averages of both `x` and `-x` minus infinity.
        negated = x.unary("negate").unary("average_pool", result.type, **geometry)
        plain.binary("subtract", negated).finish("multiply", x.number(0.5), result)


@support_rule
def static_channels(node: Node) -> str | None:
    """With padding or dilation, the number of channels is static."""
    is_static = isinstance(node.output.shape[3], int)
    return "it is not" if _needs_convolution(node) and not is_static else None


@lowering(ops.max_pool, rules=[static_channels])
def pool(out: GraphEmitter, node: Node) -> None:
    """Lower a max pool. On x86 the node loses NaN, so sums find the windows that hold one."""
    x, geometry = GraphTensor.of(out, node.inputs[0]), _geometry(node, node.attrs.window)
    if node.output.quant or not may_hold_nan(node.inputs[0]):
        out.node_with_clamp("max_pool", node.output, **geometry, input=x.id)
    else:
        peaks = x.unary("max_pool", node.output.type, **geometry)
        peaks.finish("add", _nan_in_windows(x, node), node.output)


def _nan_in_windows(x: GraphTensor, node: Node) -> GraphTensor:
    """Return NaN for each window of a max pool that holds a NaN, and zero for the others."""
    attrs, type, geometry = node.attrs, node.output.type, _geometry(node, node.attrs.window)
    if attrs.window == x.type.shape[1:3] and not _needs_convolution(node):
        return x.only_nan().unary("global_average_pool", type, flags=schema.KEEP_AXES)
    # After a ReLU, this spares a pass over the whole input.
    summed = x if _has_no_negatives(node.inputs[0]) else x.only_nan()
    if not _needs_convolution(node):
        return _nan_if_negative(summed.unary("average_pool", type, **geometry))
    channels = type.max_shape[3]
    packing = "depthwise_conv", channels, attrs.stride, attrs.dilation, attrs.padding
    layer = {
        "filter": x.out.constant(torch.ones(1, *attrs.window, channels), packing),
        "bias": x.out.constant(torch.zeros(channels), packing),
        "group_inputs": 1,
        "group_outputs": 1,
        "groups": channels,
    }
    # Releases up to 1.4.1 overwrite a layer's padding when they fuse a separate clamp into it.
    negative = summed.unary("depthwise_conv", type, limits=(-math.inf, 0.0), **geometry, **layer)
    return _nan_unless_finite(negative)


@support_rule
def static_size(node: Node) -> str | None:
    """The result's height and width are static."""
    return None if all(isinstance(size, int) for size in node.attrs.size) else "they are dynamic"


@lowering(ops.resize_bilinear, rules=[static_size, finite_input])
def resize_bilinear(out: GraphEmitter, node: Node) -> None:
    (height, width), flags = (
        node.attrs.size,
        schema.ALIGN_CORNERS if node.attrs.align_corners else 0,
    )
    out.node(
        "resize_bilinear",
        height=height,
        width=width,
        input=out.id(node.inputs[0]),
        output=out.id(node.output),
        flags=flags,
    )


@support_rule
def over_image(node: Node) -> str | None:
    """The mean is over the height and width of a channels-last image."""
    shape = node.inputs[0].shape
    is_image = len(shape) == 4 and all(
        (axis in node.attrs.axes) == (axis in (1, 2)) or shape[axis] == 1 for axis in range(4)
    )
    return (
        None
        if is_image
        else f"it reduces axes {list(node.attrs.axes)} of {node.inputs[0].type.with_ranges()}"
    )


@lowering(ops.mean, rules=[over_image])
def mean(out: GraphEmitter, node: Node) -> None:
    out.node(
        "global_average_pool",
        input=out.id(node.inputs[0]),
        output=out.id(node.output),
        flags=schema.KEEP_AXES,
    )


@support_rule
def static_float32_input(node: Node) -> str | None:
    """The input is float32, of a static shape."""
    type = node.inputs[0].type
    return None if type.dtype == torch.float32 and type.is_static else f"it is {type.with_ranges()}"


@lowering(argmax_pool, rules=[static_float32_input], exempt_from=[float32])
def argmax(out: GraphEmitter, node: Node) -> None:
    x, (peaks, indices) = GraphTensor.of(out, node.inputs[0]), node.outputs
    if may_hold_nan(node.inputs[0]):
        # The node skips NaN. So a row that has any becomes 1 at each NaN, and 0 elsewhere.
        is_nan = x.is_nan()
        has_nan = is_nan.unary("global_average_pool", peaks.type, flags=schema.KEEP_AXES)
        negated = has_nan.unary("ceiling").binary("subtract", 1.0).binary("prelu", x, x.type)
        x = is_nan.binary("subtract", negated)
    # ExecuTorch 1.0 crashes on the pool. It lacks `sin`, so this unused node makes it refuse the
    # file instead.
    x.unary("sin")
    io_fields = {"input": x.id, "output": out.id(peaks), "indices": out.id(indices)}
    out.node("argmax_pool", None, window_height=1, window_width=x.type.shape[2], **io_fields)
