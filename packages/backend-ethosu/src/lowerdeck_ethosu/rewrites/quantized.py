"""Rewrites of quantized operators to integer ones, where TOSA's rewrites do not suit the NPU.

The NPU either lacks the operator that TOSA would use, or rounds it differently.
"""

import math

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement
from lowerdeck.passes.integer import Fixed, convolve, quant_of, quantized_rewrite
from lowerdeck_ethosu.rewrites.layers import unpadded_fractions
from lowerdeck_ethosu.rewrites.products import along_axis
from lowerdeck_ethosu.rules import BRICK, covers_input

_LARGEST_WEIGHT = 127
_TALLEST_WINDOW = 256
_FEW_IMAGES = 8


@quantized_rewrite(ops.sum, ops.mean, ops.avg_pool)
def sum_over_positions(b: Builder, node: Node) -> Replacement:
    """Sum over positions as a depthwise convolution with ones, shaped to keep the NPU busy.

    With a single output position, most of the NPU would idle. So groups of 16 channels are laid
    side by side as positions, and if there are many positions, the rows are added up first.
    """
    shape, axes = node.inputs[0].type.max_shape, _summed_axes(node)
    if not axes or axes[-1] - axes[0] != len(axes) - 1:
        return None
    batch, channels = math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])
    height, width = shape[axes[0]], math.prod(shape[axes[0] + 1 : axes[-1] + 1])
    is_image = len(shape) == 4 and axes == (1, 2)
    if not is_image and (channels < BRICK or batch > _FEW_IMAGES):
        return None
    height, width = (width, 1) if height == 1 else (height, width)
    if max(height, width) > _TALLEST_WINDOW:
        return None
    x = _in_at_most_16_bits(Fixed.of(b, node.inputs[0]))
    x = x.with_value(b.reshape(x.value, (batch, height, width, channels)))
    has_bricks = channels % BRICK == 0 and channels > BRICK
    # To reshape an image that has other readers, Vela copies it, which costs more than the sums.
    is_shared = is_image and not node.inputs[0].only_user
    if width > 1 and (is_shared or height * width > (_TALLEST_WINDOW if has_bricks else BRICK)):
        rows = _column_sums(x)
        x = rows.at(rows.scale * max(rows.bound / torch.iinfo(torch.int16).max, 1), torch.int16)
    depth = BRICK if has_bricks else channels
    count = x.value.type.max_elements // (batch * channels)
    total = _column_sums(x.with_value(b.reshape(x.value, (batch, count, channels // depth, depth))))
    result = total.times(1 if node.op is ops.sum else 1 / (height * width))
    return b.reshape(result.to(quant_of(node.output)), node.output.shape)


def _summed_axes(node: Node) -> tuple[int, ...]:
    if node.op is not ops.avg_pool:
        return tuple(node.attrs.axes)
    return (1, 2) if covers_input(node) else ()


def _column_sums(x: Fixed) -> Fixed:
    _, height, _, channels = x.value.type.max_shape
    return convolve(x, torch.ones(channels, height, 1, 1), groups=channels)


@quantized_rewrite(ops.avg_pool)
def avg_pool_by_sums(b: Builder, node: Node) -> Replacement:
    """Average as a depthwise convolution with ones, times the reciprocal of each window's count."""
    x, attrs = _in_at_most_16_bits(Fixed.of(b, node.inputs[0])), node.attrs
    channels, area = x.value.type.max_shape[-1], math.prod(attrs.window)
    ones = torch.ones(channels, *attrs.window, 1, dtype=torch.int8)
    stride = (1, 1) if covers_input(node) else attrs.stride
    means = convolve(x, ones, stride=stride, padding=attrs.padding, groups=channels)
    means = means.times(1 / area)
    if any(map(any, attrs.padding)):
        means = _in_16_bits(means, x) * Fixed.of(b, b.constant(1 / unpadded_fractions(node)))
    return means.to(quant_of(node.output))


@quantized_rewrite(ops.resize_bilinear)
def resize_by_matrices(b: Builder, node: Node) -> Replacement:
    """Resize by one constant matrix product for each axis, with 16 bits between the two."""
    x = source = _in_at_most_16_bits(Fixed.of(b, node.inputs[0]))
    axes = [axis for axis in (1, 2) if x.value.shape[axis] != node.output.shape[axis]]
    for axis in axes:
        old, new = x.value.type.max_shape[axis], node.output.type.max_shape[axis]
        matrix, total = _interpolation(old, new, node.attrs.align_corners)

        def finish(sums: Fixed, axis: int = axis, total: int = total) -> Fixed:
            means, result = sums.times(1 / total), quant_of(node.output)
            return Fixed.of(b, means.to(result)) if axis == axes[-1] else _in_16_bits(means, source)

        x = along_axis(x, axis, matrix, finish)
    return x.to(quant_of(node.output))


def _interpolation(old: int, new: int, align_corners: bool) -> tuple[torch.Tensor, int]:
    """Return the interpolation weights in the shape [new, old], and the sum of each row."""
    phases, step, offset = ops.sampling(old, new, align_corners)
    total, rows = min(phases, _LARGEST_WEIGHT), torch.arange(new)
    positions = (rows * step + offset).clamp(0, (old - 1) * phases)
    far_share = (positions % phases * total / phases).round().to(torch.int8)
    matrix = torch.zeros(new, old, dtype=torch.int8)
    matrix[rows, positions // phases] = total - far_share
    matrix[rows, (positions // phases + 1).clamp(max=old - 1)] += far_share
    return matrix, total


@quantized_rewrite(ops.matmul)
def int16_matmul_by_bytes(b: Builder, node: Node) -> Replacement:
    """Compute a 16-bit matrix product as three 8-bit products of the high and low bytes."""
    if all(x.dtype != torch.int16 for x in node.inputs):
        return None
    left, right = (Fixed.of(b, x) for x in node.inputs)
    if node.attrs.transpose_b:
        right = right.with_value(b.swap_axes(right.value, 1, 2))
    (left_high, left_low), (right_high, right_low) = (
        _high_and_low_bytes(left),
        _high_and_low_bytes(right),
    )

    def product(rows: Fixed, columns: Fixed) -> Fixed:
        sums = b.integer_matmul(rows.value, columns.value, left_zero_point=0, right_zero_point=0)
        return Fixed(b, sums, rows.scale * columns.scale, rows.value.type.max_shape[-1] * 128**2)

    corrections = product(left_high, right_low) + product(left_low, right_high)
    return (product(left_high, right_high) + corrections).to(quant_of(node.output))


def _high_and_low_bytes(x: Fixed) -> tuple[Fixed, Fixed]:
    high = x.at(x.scale * x.bound / 127, torch.int8)
    return high, (x - high).at(high.scale / 254, torch.int8)


def _in_at_most_16_bits(x: Fixed) -> Fixed:
    return x if x.value.dtype in ops.SUM_TYPES else _in_16_bits(x, x)


def _in_16_bits(x: Fixed, within: Fixed) -> Fixed:
    """Rescale `x` to int16, on a scale that spans the range of `within`, which must cover `x`."""
    return x.at(within.scale * within.bound / torch.iinfo(torch.int16).max, torch.int16)
