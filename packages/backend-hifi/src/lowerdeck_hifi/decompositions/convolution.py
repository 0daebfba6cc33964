"""Rewrites of convolutions and pools outside nnlib's limits as convolutions within them."""

import torch

from lowerdeck.backend import align
from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.passes import Replacement, pad_before_conv, rewrite
from lowerdeck_hifi import operators
from lowerdeck_hifi.lowerings import windows

_UNPADDED = ((0, 0), (0, 0))


def _is_static_2d(node: Node) -> bool:
    return node.output.rank == 4 and node.inputs[0].type.is_static


def _fits_kernel(node: Node) -> bool:
    """Return whether a float `conv` breaks no rule but those on its channels and its alignment."""
    return not any(rule.check(node) for rule in windows.INTEGER_CONV_RULES)


def _padded_to(b: Builder, node: Node, sizes: list[int]) -> Value:
    """Return a convolution's input with its padding, cropped or extended to these spatial sizes."""
    x, padding = node.inputs[0], [(0, 0)] * 4
    for axis, size, (before, _) in zip((1, 2), sizes, node.attrs.padding, strict=True):
        padding[axis] = before, max(size - before - x.type.max_shape[axis], 0)
    return b.narrow(b.narrow(b.pad(x, padding), 1, 0, sizes[0]), 2, 0, sizes[1])


@rewrite(ops.conv)
def dilated_by_phases(b: Builder, node: Node) -> Replacement:
    """Rewrite a dilated `conv` as an undilated one on each phase of the input, which wastes no
    products. A phase is every d-th row and column, for a dilation of d.
    """
    if not _is_static_2d(node) or not windows.undilated.check(node):
        return None
    (x, weight, bias), attrs = node.inputs, node.attrs
    (batch, _, _, channels), (_, *counts, filters) = x.shape, node.output.type.max_shape
    down, across = dilation = [
        step if side > 1 else 1
        for step, side in zip(attrs.dilation, windows.kernel_size(node), strict=True)
    ]
    axes = zip(counts, attrs.stride, windows.kernel_size(node), dilation, strict=True)
    height, width = sizes = [align((n - 1) * s + (k - 1) * d + 1, d) for n, s, k, d in axes]
    padded = _padded_to(b, node, sizes)
    plain = {"stride": (1, 1), "padding": _UNPADDED, "dilation": (1, 1)}
    if height == 1:
        # Reshaped into rows of d samples, a signal has its phases as columns, with no transpose.
        folded = b.reshape(padded, (batch, width // across, across, channels))
        column = b.reshape(weight, (filters, weight.shape[2], 1, weight.shape[3]))
        dense = b.unsqueeze(b.flatten(b.like(node, folded, column, bias, **plain), 1, 3), 1)
    else:
        split = b.reshape(padded, (batch, height // down, down, width // across, across, channels))
        phases = b.flatten(b.transpose(split, (0, 2, 4, 1, 3, 5)), 0, 3)
        result = b.like(node, phases, weight, bias, **plain)
        result = b.reshape(result, (batch, down, across, *result.shape[1:]))
        dense = b.flatten(b.flatten(b.transpose(result, (0, 3, 1, 4, 2, 5)), 3, 5), 1, 3)
    for axis, count, stride in zip((1, 2), counts, attrs.stride, strict=True):
        dense = b.narrow(dense, axis, 0, count, stride)
    return dense


@rewrite(ops.conv)
def skip_before_convolving(b: Builder, node: Node) -> Replacement:
    """Slice away the pixels that a `conv` skips if its stride is longer than its window, so that
    the stride becomes the window's size.
    """
    if not _is_static_2d(node) or not windows.strides_fit.check(node):
        return None
    counts, window = node.output.type.max_shape[1:3], windows.kernel_size(node)
    axes = list(zip(counts, node.attrs.stride, window, strict=True))
    # A window of 1 needs only a strided slice. For a longer one, the axis is reshaped into rows as
    # long as the stride, so it must be padded to a multiple of that.
    x = _padded_to(b, node, [n * s if s > k > 1 else (n - 1) * s + k for n, s, k in axes])
    for axis, (count, stride, side) in enumerate(axes, start=1):
        if side == 1:
            x = b.narrow(x, axis, 0, count, stride)
        elif stride > side:
            rows = b.reshape(x, with_size(x.shape, axis, count, stride))
            x = b.flatten(b.narrow(rows, axis + 1, 0, side), axis, axis + 2)
    strides = [min(stride, side) for _, stride, side in axes]
    return b.like(node, x, *node.inputs[1:], stride=strides, padding=_UNPADDED)


@rewrite(ops.conv)
def add_empty_channel(b: Builder, node: Node) -> Replacement:
    """Give a float `conv` with an odd number of input channels one more channel, of zeros."""
    if not _fits_kernel(node) or not windows.even_channels.check(node):
        return None
    x, weight, bias = node.inputs
    return b.like(node, b.pad_axis(x, 3, 0, 1), _with_empty_channel(b, weight), bias)


def _with_empty_channel(b: Builder, weight: Value) -> Value:
    if weight.data is None:
        return b.pad_axis(weight, 3, 0, 1)
    # The builder would not fold a large constant that grows.
    return Value.constant(torch.nn.functional.pad(weight.data, (0, 1)), weight.name)


@rewrite(operators.scaled_conv)
def pad_with_zero_point(b: Builder, node: Node) -> Replacement:
    """Pad a quantized `conv`'s input in a separate step, if it is smaller than the window."""
    if not _is_static_2d(node) or not windows.window_fits.check(node):
        return None
    return pad_before_conv(b, node, node.attrs.zero_points[0])


@rewrite(ops.conv, operators.scaled_conv)
def image_by_image(b: Builder, node: Node) -> Replacement:
    """Convolve the images of a batch one at a time and join the results, if the images would not
    otherwise be aligned in memory.
    """
    is_ready = node.op is operators.scaled_conv or _fits_kernel(node)
    if not is_ready or not windows.images_align.check(node):
        return None
    x, *parameters = node.inputs
    images = (b.narrow(x, 0, index, 1) for index in range(x.type.max_shape[0]))
    return b.concat(*(b.like(node, image, *parameters) for image in images), axis=0)


@rewrite(ops.avg_pool)
def avg_pool_by_conv(b: Builder, node: Node) -> Replacement:
    """Rewrite an `avg_pool` whose window is too large as a depthwise `conv` with weights of 1,
    divided by the number of input pixels in each window.
    """
    (x,), attrs = node.inputs, node.attrs
    if not _is_static_2d(node):
        return None

    def window_sums(image: Value) -> Value:
        channels = image.type.max_shape[-1]
        ones = b.constant(torch.ones(channels, *attrs.window, 1, dtype=x.dtype))
        geometry = {"stride": attrs.stride, "padding": attrs.padding, "dilation": (1, 1)}
        return b.conv(image, ones, b.zero_bias(ones), groups=channels, **geometry)

    counts = window_sums(b.constant(torch.ones(1, *x.type.max_shape[1:3], 1, dtype=x.dtype)))
    return b.div(window_sums(x), counts)
