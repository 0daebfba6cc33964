"""Lowerings of convolutions and pools. nnlib's kernels take one image per call."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import constant_bias, lowering, support_rule, two_dimensional
from lowerdeck.c_folder import SCRATCH, Argument, Emitter
from lowerdeck.c_folder.kernels import (
    call_pool,
    image_pointers,
    window_geometry,
)
from lowerdeck.ir import Node, ops
from lowerdeck.passes import needs_division
from lowerdeck_hifi import operators, rules, scratch
from lowerdeck_hifi.kernels import ALIGNMENT, NULL
from lowerdeck_hifi.lowerings.elementwise import call_clamp
from lowerdeck_hifi.lowerings.layers import multiply_rows, one_scale
from lowerdeck_hifi.scratch import CHANNELS_LAST, Window

_CONV_TYPES = {
    torch.float32: "f32",
    torch.uint8: "asym8uxasym8u",
    torch.int8: "v2_per_chan_sym8sxasym8s",
    torch.int16: "v2_per_chan_sym8sxsym16s",
}
_POOL_TYPES = {torch.float32: "f32", torch.uint8: "asym8u", torch.int8: "8", torch.int16: "16"}
_LARGEST_AVERAGED_SIDE = 256
_LARGEST_EXACT_AVERAGE = {1: 1024, 2: 198}
"""The largest window, by the bytes of an element, for which multiplying by nnlib's Q31 reciprocal
rounds every sum as dividing would.
"""


def kernel_size(node: Node) -> Sequence[int]:
    return vars(node.attrs).get("window") or node.inputs[1].type.max_shape[1:-1]


def _is_pointwise(node: Node) -> bool:
    attrs = node.attrs
    is_dense = {attrs.groups, *kernel_size(node), *attrs.stride} == {1}
    return is_dense and not any(map(any, attrs.padding))


def _is_standard(node: Node) -> bool:
    return node.attrs.groups == 1 and not _is_pointwise(node)


def is_grouped(layer: Node) -> bool:
    """Return whether a layer is a convolution with several groups of several channels each."""
    return vars(layer.attrs).get("groups", 1) not in (1, layer.inputs[0].shape[-1])


@support_rule
def groups_have_constant_weights(node: Node) -> str | None:
    """The convolution has one group, or a constant weight."""
    is_fine = node.attrs.groups == 1 or node.inputs[1].is_constant
    return None if is_fine else "the weight is computed at run time"


@support_rule
def plain_or_depthwise(node: Node) -> str | None:
    """The convolution has one group, or is depthwise."""
    return f"it has {node.attrs.groups} groups" if is_grouped(node) else None


@support_rule
def undilated(node: Node) -> str | None:
    """The window is not dilated."""
    axes = zip(kernel_size(node), node.attrs.dilation, strict=True)
    return None if all(1 in axis for axis in axes) else f"the dilation is {node.attrs.dilation}"


@support_rule
def window_fits(node: Node) -> str | None:
    """The window is no larger than the unpadded input."""
    window, space = tuple(kernel_size(node)), node.inputs[0].type.max_shape[1:-1]
    fits = all(side <= size for side, size in zip(window, space, strict=True))
    return None if fits else f"it is {window} on {space}"


@support_rule
def strides_fit(node: Node) -> str | None:
    """The stride is at most the window's width, and in a depthwise convolution also at most its
    height.
    """
    axes = list(zip(node.attrs.stride, kernel_size(node), strict=True))
    limited = axes[-1:] if node.attrs.groups == 1 else axes
    return None if all(stride <= side for stride, side in limited) else f"it is {node.attrs.stride}"


@support_rule
def even_channels(node: Node) -> str | None:
    """The number of input channels is even, unless the convolution is depthwise or 1x1."""
    channels = node.inputs[0].type.max_shape[-1]
    return f"it is {channels}" if _is_standard(node) and channels % 2 else None


def _misaligned_image(node: Node) -> str | None:
    batch = node.output.type.max_shape[0]
    sizes = (x.type.max_bytes // batch for x in (node.inputs[0], node.output) if batch > 1)
    return next((f"one is {size} bytes" for size in sizes if size % ALIGNMENT), None)


@support_rule
def images_align(node: Node) -> str | None:
    """Each image of a batch is a multiple of 16 bytes, unless the convolution is depthwise, 1x1 or
    8-bit.
    """
    is_exempt = node.inputs[0].dtype.itemsize == 1 or not (_is_standard(node) or is_grouped(node))
    return None if is_exempt else _misaligned_image(node)


@support_rule
def averaged_images_align(node: Node) -> str | None:
    """In 16 bits, each image of a batch is a multiple of 16 bytes."""
    return _misaligned_image(node) if node.output.dtype == torch.int16 else None


@support_rule
def reciprocal_is_exact(node: Node) -> str | None:
    """Multiplying by the reciprocal of the window's size is as exact as dividing. That size is at
    most 1024 for 8-bit data and 198 for 16-bit data. For floats it is a power of two, unless only
    layers read the result.
    """
    window, dtype = node.attrs.window, node.output.dtype
    if dtype.is_floating_point:
        is_exact = not needs_division(node)
    else:
        is_exact = math.prod(window) <= _LARGEST_EXACT_AVERAGE.get(dtype.itemsize, 0)
    return None if is_exact else f"the window is {window}"


@support_rule
def average_is_small(node: Node) -> str | None:
    """The window is at most 256 a side."""
    window = node.attrs.window
    return None if max(window) <= _LARGEST_AVERAGED_SIDE else f"it is {window}"


_GEOMETRY = [
    two_dimensional,
    groups_have_constant_weights,
    constant_bias,
    undilated,
    window_fits,
    strides_fit,
]


SIGNED_CONV_RULES = (*rules.GENERAL, rules.floats, *_GEOMETRY)
"""The rules that a float convolution must meet for a signed kernel to run it once quantized."""

INTEGER_CONV_RULES = (*SIGNED_CONV_RULES, plain_or_depthwise)
"""The same for the kernels of any type. Only the signed ones take groups."""


def _window(node: Node) -> Window:
    return Window._make(window_geometry(node, kernel_size(node)))


def _quantization(out: Emitter, node: Node) -> tuple[Sequence[Argument], Sequence[Argument]]:
    """Return a convolution's scaling arguments, which precede its format codes, and its activation
    arguments, which follow its scratch.
    """
    if node.op is ops.conv:
        return (), ()
    in_zero, weight_zero, out_zero = node.attrs.zero_points
    if node.output.dtype == torch.uint8:
        return (-in_zero, -weight_zero, *one_scale(node), out_zero), ()
    scales = (replace(out.at(x), drops_const=node.attrs.groups == 1) for x in node.inputs[3:])
    return (-in_zero, *scales, out_zero), (node.attrs.low, node.attrs.high, NULL)


def _convolve_groups(out: Emitter, node: Node) -> None:
    """Call the kernel that reads each group's channels where they lie. It has no activation."""
    (_, weight, bias, *scales), attrs, y = node.inputs, node.attrs, node.output
    window, (filters, *_, depth) = _window(node), weight.type.max_shape
    out.call(
        f"xa_nn_conv2d_{_CONV_TYPES[y.dtype].removeprefix('v2_')}",
        *image_pointers(out, node),
        *map(out.at, (weight, bias)),
        *(*window[:5], depth, 1, 1, filters, *window[5:]),
        -attrs.zero_points[0],
        *(replace(out.at(x), drops_const=True) for x in scales),
        attrs.zero_points[2],
        CHANNELS_LAST,
        SCRATCH,
        loops=y.type.max_shape[:1],
        scratch=scratch.grouped_convolution(window, depth, filters, y.dtype),
        macs=node.arithmetic,
    )
    if (attrs.low, attrs.high) != (torch.iinfo(y.dtype).min, torch.iinfo(y.dtype).max):
        call_clamp(out, out.at(y), y, attrs.low, attrs.high)


def _convolve(out: Emitter, node: Node) -> None:
    if is_grouped(node):
        _convolve_groups(out, node)
        return
    if _is_pointwise(node):
        multiply_rows(out, node)
        return
    (_, weight, bias, *_), dtype, window = node.inputs, node.output.dtype, _window(node)
    (result, x), (scaling, activation) = image_pointers(out, node), _quantization(out, node)
    count = weight.type.max_shape[0] // node.attrs.groups
    if _is_standard(node):
        kind, operands, formats = "std", (x, out.at(weight)), [CHANNELS_LAST]
        memory = scratch.convolution(window, count, dtype)
    else:
        assert weight.data is not None
        filters = out.constant(weight.data.permute(1, 2, 0, 3), weight.name)
        kind, operands, formats = "depthwise", (filters, x), [CHANNELS_LAST] * 2
        memory = scratch.depthwise(window, count, dtype)
    out.call(
        f"xa_nn_conv2d_{kind}_{_CONV_TYPES[dtype]}",
        result,
        *operands,
        out.at(bias),
        *window.arguments_with(count),
        *scaling,
        *formats,
        SCRATCH,
        *activation,
        loops=node.output.type.max_shape[:1],
        scratch=memory,
        macs=node.arithmetic,
    )


_CONV_NOTE = "nnlib's `conv2d_std` or `conv2d_depthwise`, or for 1x1 its `matmul`."

conv = lowering(
    ops.conv,
    rules=[rules.floats, *_GEOMETRY, plain_or_depthwise, even_channels, images_align],
    note=_CONV_NOTE,
)(_convolve)

scaled_conv = lowering(
    operators.scaled_conv,
    rules=[*_GEOMETRY, images_align],
    note=f"{_CONV_NOTE} With groups, its `conv2d`.",
)(_convolve)


def _pool(out: Emitter, node: Node) -> None:
    kind, dtype = "maxpool" if node.op is ops.max_pool else "avgpool", node.output.dtype
    images, window, batch = image_pointers(out, node), _window(node), node.output.type.max_shape[:1]
    out.call(
        f"xa_nn_{kind}_{_POOL_TYPES[dtype]}",
        *images,
        *window,
        CHANNELS_LAST,
        CHANNELS_LAST,
        SCRATCH,
        loops=batch,
        scratch=scratch.pool(window, kind, dtype),
    )
    if node.op is ops.max_pool and dtype.is_floating_point:
        out.call("ld_restore_pooled_nans", *images, *window, loops=batch)


max_pool = lowering(
    ops.max_pool,
    rules=[rules.floats_or_quantized, undilated, window_fits],
    note="nnlib. In float, our own C then restores any NaN.",
)(_pool)

_AVERAGES = ops.avg_pool, ops.integer_avg_pool
_AVERAGE_RULES = [rules.floats_or_quantized, window_fits, average_is_small]

avg_pool = lowering(
    *_AVERAGES, rules=[*_AVERAGE_RULES, reciprocal_is_exact, averaged_images_align], note="nnlib."
)(_pool)


own_avg_pool = lowering(*_AVERAGES, rules=_AVERAGE_RULES, note="Our own C, which divides.")(
    call_pool
)
