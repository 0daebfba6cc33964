"""Convolutions, pools and resizing, and the reductions that pools can do."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import (
    constant_bias,
    constant_weights,
    lowering,
    support_rule,
    two_dimensional,
)
from lowerdeck.ir import Dim, Node, Value, ops
from lowerdeck_xnnpack import schema
from lowerdeck_xnnpack.encoder import GraphEmitter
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
    """It extends its result by less than its stride."""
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


@lowering(ops.max_pool, ops.avg_pool)
def pool(out: GraphEmitter, node: Node) -> None:
    kind = "max_pool" if node.op is ops.max_pool else "average_pool"
    out.node_with_clamp(
        kind, node.output, **_geometry(node, node.attrs.window), input=out.id(node.inputs[0])
    )


@support_rule
def static_size(node: Node) -> str | None:
    """The result's height and width are static."""
    return None if all(isinstance(size, int) for size in node.attrs.size) else "they are dynamic"


@lowering(ops.resize_bilinear, rules=[static_size])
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
    """It reduces the height and width of a channels-last image."""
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
    (x,), (peaks, indices) = node.inputs, node.outputs
    ends = {"input": out.id(x), "output": out.id(peaks), "indices": out.id(indices)}
    out.node("argmax_pool", None, window_height=1, window_width=x.shape[2], **ends)
