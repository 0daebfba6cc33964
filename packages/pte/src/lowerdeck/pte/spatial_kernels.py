"""Lowerings of convolutions and pools to the runtime's kernels, which are channels-first."""

from collections.abc import Callable

import torch

from lowerdeck.backend import lowering, support_rule, two_dimensional
from lowerdeck.ir import Node, TensorType, Value, ops
from lowerdeck.pte.emitter import KernelEmitter
from lowerdeck.pte.kernel_rules import floating_point, not_half
from lowerdeck.pte.plan import TensorSlot


def _channels_first_type(type: TensorType) -> TensorType:
    return type.with_shape(type.shape[axis] for axis in ops.channels_first_order(type.rank))


def _channels_first(out: KernelEmitter, x: Value) -> TensorSlot:
    return out.call(
        "permute_copy.out", x, ops.channels_first_order(x.rank), into=_channels_first_type(x.type)
    )


def _in_channels_first(
    out: KernelEmitter, node: Node, kernel: Callable[[TensorSlot, TensorType], TensorSlot]
) -> None:
    """Call `kernel` between transposes to and from channels-first order."""
    result = kernel(_channels_first(out, node.inputs[0]), _channels_first_type(node.output.type))
    out.call(
        "permute_copy.out", result, ops.channels_last_order(node.output.rank), into=node.output
    )


def _padded(out: KernelEmitter, x: TensorSlot, node: Node, value: float) -> TensorSlot:
    """Pad `x` in a call of its own, since the kernels can only pad both sides equally."""
    padding = node.attrs.padding
    sides = [side for pair in reversed(padding) for side in pair]
    space = (size + sum(pair) for size, pair in zip(x.type.shape[2:], padding, strict=True))
    type = x.type.with_shape((*x.type.shape[:2], *space))
    return out.call("constant_pad_nd.out", x, sides, value, into=type) if any(sides) else x


@support_rule
def small_output_padding(node: Node) -> str | None:
    """The output padding is less than the stride."""
    pairs = zip(node.attrs.padding, node.attrs.stride, strict=True)
    return (
        None
        if all(0 <= before - after < stride for (before, after), stride in pairs)
        else "it is not"
    )


@support_rule
def evenly_padded(node: Node) -> str | None:
    """Both sides have the same padding, of at most half the window."""
    pairs = zip(node.attrs.padding, node.attrs.window, strict=True)
    is_even = all(before == after <= window // 2 for (before, after), window in pairs)
    return None if is_even else f"it is {node.attrs.padding}"


@lowering(ops.conv, rules=[floating_point, not_half, two_dimensional])
def conv(out: KernelEmitter, node: Node) -> None:
    (_, weight, bias), attrs = node.inputs, node.attrs

    def kernel(x: TensorSlot, result: TensorType) -> TensorSlot:
        operands = _padded(out, x, node, 0), _channels_first(out, weight), bias
        return out.call(
            "convolution.out",
            *operands,
            attrs.stride,
            (0, 0),
            attrs.dilation,
            False,
            (0, 0),
            attrs.groups,
            into=result,
        )

    _in_channels_first(out, node, kernel)


@lowering(
    ops.conv_transpose, rules=[floating_point, not_half, two_dimensional, small_output_padding]
)
def conv_transpose(out: KernelEmitter, node: Node) -> None:
    (_, weight, bias), attrs = node.inputs, node.attrs
    outputs, *window, inputs = weight.shape
    groups, per_group = attrs.groups, outputs // attrs.groups

    def kernel(x: TensorSlot, result: TensorType) -> TensorSlot:
        grouped = out.view(weight, weight.type.with_shape((groups, per_group, *window, inputs)))
        swapped = out.call(
            "permute_copy.out",
            grouped,
            (0, 4, 1, 2, 3),
            into=weight.type.with_shape((groups, inputs, per_group, *window)),
        )
        filters = out.view(swapped, weight.type.with_shape((groups * inputs, per_group, *window)))
        padding, extra = zip(
            *((before, before - after) for before, after in attrs.padding), strict=True
        )
        return out.call(
            "convolution.out",
            x,
            filters,
            bias,
            attrs.stride,
            padding,
            attrs.dilation,
            True,
            extra,
            groups,
            into=result,
        )

    _in_channels_first(out, node, kernel)


@lowering(ops.max_pool)
def max_pool(out: KernelEmitter, node: Node) -> None:
    attrs, dtype = node.attrs, node.output.dtype
    least = -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min

    def kernel(x: TensorSlot, result: TensorType) -> TensorSlot:
        geometry = attrs.window, attrs.stride, (0, 0), attrs.dilation, False
        results = [result, TensorType(torch.int64, result.shape)]
        return out.call(
            "max_pool2d_with_indices.out", _padded(out, x, node, least), *geometry, into=results
        )

    _in_channels_first(out, node, kernel)


@lowering(ops.avg_pool, rules=[floating_point, not_half, evenly_padded])
def avg_pool(out: KernelEmitter, node: Node) -> None:
    geometry = node.attrs.window, node.attrs.stride, [before for before, _ in node.attrs.padding]
    _in_channels_first(
        out,
        node,
        lambda x, result: out.call("avg_pool2d.out", x, *geometry, False, False, None, into=result),
    )


@lowering(ops.resize_bilinear, rules=[floating_point])
def resize_bilinear(out: KernelEmitter, node: Node) -> None:
    sampling = node.attrs.size, node.attrs.align_corners, None
    _in_channels_first(
        out,
        node,
        lambda x, result: out.call("upsample_bilinear2d.vec_out", x, *sampling, into=result),
    )
