"""Exact rewrites of the integer operators that the NPU supports but runs slowly."""

import math

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes import Replacement, fold_columns_into_channels, rewrite
from lowerdeck.passes.integer import rescale
from lowerdeck_ethosu.rewrites.copies import by_product
from lowerdeck_ethosu.rules import BRICK, LONGEST_AXIS, LONGEST_SHIFT, can_transpose

_LONG_ROW = 64
_SHALLOW_INPUT = 4
_FEW_POSITIONS = 4


@rewrite(ops.integer_conv)
def fold_stem(b: Builder, node: Node) -> Replacement:
    """Fold pairs of columns into the channels, in a stride-2 convolution with few channels.

    That is a reshape, so it costs nothing.
    """
    if not _is_stem(node):
        return None
    attrs = node.attrs
    return fold_columns_into_channels(b, node, attrs.zero_point, attrs.weight_zero_point)


@rewrite(ops.integer_conv)
def fold_untransposed_stem(b: Builder, node: Node) -> Replacement:
    """Apply `fold_stem` unless the input comes from a transpose.

    After a transpose, the fold takes more cycles on U85. It still saves SRAM, since pixels are
    padded to 16 channels, so `fold_stem` itself applies if the user asks for little SRAM.
    """
    return None if node.inputs[0].made_by(ops.transpose) else fold_stem.function(b, node)


@rewrite(ops.rescale)
def pair_pixels_of_stem(b: Builder, node: Node) -> Replacement:
    """Compute two pixels at once, in a stride-2 convolution from a few channels to at most 8.

    Vela pads each pixel to 16 channels, so the result then takes half the SRAM.
    """
    sums, *scales = node.inputs
    conv = sums.made_by(ops.integer_conv)
    if not conv or not _is_stem(conv) or 2 * sums.type.max_shape[3] > BRICK:
        return None
    (x, weight, bias), attrs = conv.inputs, conv.attrs
    if x.type.max_shape[2] != 2 * sums.type.max_shape[2] or x.type.max_shape[2] % 4:
        return None
    assert weight.data is not None
    # The second pixel's window lies one stride to the right of the first one's.
    filters = [
        F.pad(weight.data, (0, 0, start, 2 - start), value=attrs.weight_zero_point)
        for start in (0, 2)
    ]

    def twice(each: Value) -> Value:
        return each if each.shape == (1,) and each is not bias else b.concat(each, each, axis=0)

    wide = b.like(conv, x, b.constant(torch.cat(filters)), twice(bias), stride=(attrs.stride[0], 4))
    assert wide.producer
    pairs = fold_columns_into_channels(b, wide.producer, attrs.zero_point, attrs.weight_zero_point)
    return b.reshape(b.like(node, pairs, *map(twice, scales)), node.output.shape)


def _is_stem(conv: Node) -> bool:
    """Return whether a convolution takes an image of a few channels, with a stride of 2."""
    (x, weight, _), attrs = conv.inputs, conv.attrs
    _, _, width, depth = x.type.max_shape
    is_plain = attrs.groups == 1 and set(attrs.dilation) == {1} and weight.is_constant
    return is_plain and attrs.stride[1] == 2 and depth <= _SHALLOW_INPUT and width % 2 == 0


@rewrite(ops.integer_conv)
def read_last_column(b: Builder, node: Node) -> Replacement:
    """Give a shallow pointwise convolution of stride 2 a second tap, of zeros.

    TOSA would have it slice off the column that it skips, and Vela keeps a sliced image in a layout
    that slows down all of its readers. With few channels, the extra products take no time.
    """
    (x, weight, bias), attrs = node.inputs, node.attrs
    _, _, width, depth = x.type.max_shape
    is_pointwise = weight.shape[1:3] == (1, 1) and attrs.groups == 1 and not any(attrs.padding[1])
    if not is_pointwise or attrs.stride[1] != 2 or width % 2 or depth > 2 * BRICK:
        return None
    if weight.data is None or x.dtype != torch.int8:
        return None
    taps = F.pad(weight.data, (0, 0, 0, 1), value=attrs.weight_zero_point)
    return b.like(node, x, b.constant(taps), bias, dilation=(1, 1))


@rewrite(ops.transpose)
def planes_as_one_matrix(b: Builder, node: Node) -> Replacement:
    """Make an image channels-last by transposing it as a matrix of [channels, pixels], which takes
    U55 and U65 one pass instead of two.
    """
    (x,), shape = node.inputs, node.inputs[0].type.max_shape
    if node.attrs.order != (0, 2, 3, 1) or shape[0] != 1 or x.dtype.itemsize > 2:
        return None
    if math.prod(shape[2:]) > LONGEST_AXIS or len(x.users) > 1:
        return None
    return b.reshape(b.swap_axes(b.flatten(x, 2), 1, 2), node.output.shape)


@rewrite(ops.amax, ops.amin)
def extreme_over_many_channels(b: Builder, node: Node) -> Replacement:
    """Reshape a maximum or minimum over the last axis so that it mostly reduces another axis.

    Along the last axis the NPU compares one element at a time, and along others 16.
    """
    (x,), (axis, *others) = node.inputs, node.attrs.axes
    shape = x.type.max_shape
    rows, length = math.prod(shape[:axis]), shape[axis]
    if others or x.dtype not in ops.SUM_TYPES or math.prod(shape[axis + 1 :]) > 1:
        return None
    widths = [width for width in (16, 32, 24, 40, 8) if length % width == 0]
    if length >= _LONG_ROW and (widths or rows < BRICK):
        width, limits = widths[0] if widths else BRICK, torch.iinfo(x.dtype)
        neutral = limits.min if node.op is ops.amax else limits.max
        padded = b.pad_axis(b.reshape(x, (rows, length)), 1, 0, -length % width, neutral)
        columns = b.like(node, b.reshape(padded, (rows, padded.shape[1] // width, width)), axes=[1])
        result = b.like(node, columns, axes=[2])
    elif BRICK <= rows <= LONGEST_AXIS and length <= LONGEST_AXIS:
        # To reshape a tensor that has other readers, as in a softmax, Vela copies it.
        keeps_shape = axis == x.rank - 1 and shape[axis - 1] >= BRICK and can_transpose(x)
        matrices = x if keeps_shape else b.reshape(x, (1, rows, length))
        across = matrices.rank - 2
        result = b.like(node, b.swap_axes(matrices, across, across + 1), axes=[across])
    else:
        return None
    return b.reshape(result, node.output.shape)


@rewrite(ops.rescale)
def rescale_by_product(b: Builder, node: Node) -> Replacement:
    """Rewrite a `rescale` of a few long rows as a multiplication, since Vela runs an unfused
    `rescale` as a slow pool.
    """
    (x, multipliers, shifts), attrs = node.inputs, node.attrs
    if not _has_few_positions(x) or multipliers.shape != (1,):
        return None
    if x.dtype in ops.SUM_TYPES and attrs.dtype in ops.SUM_TYPES:
        product = by_product(b, x, attrs.input_zero_point)
        return b.like(node, product, multipliers, shifts, input_zero_point=0)
    assert multipliers.data is not None
    assert shifts.data is not None
    multiplier, shift = int(multipliers.data), int(shifts.data)
    if x.dtype != torch.int32 or shift > LONGEST_SHIFT or multiplier == 1 << shift:
        return None
    if _fuses_rescale(x):
        return None
    product = b.mul_shift(x, multiplier, shift=shift)
    if attrs.dtype == torch.int32:
        return product
    return rescale(b, product, 1.0, attrs.dtype, output_zero_point=attrs.output_zero_point)


@rewrite(ops.table)
def table_after_product(b: Builder, node: Node) -> Replacement:
    """Multiply by 1 ahead of a `table` on a few long rows. Vela fuses the table into that product,
    and would otherwise run it as a slow pool.
    """
    x, entries = node.inputs
    is_fused = x.only_user and x.made_by(ops.rescale, ops.clamp)
    if is_fused or not _has_few_positions(x):
        return None
    return b.table(rescale(b, by_product(b, x, 0), 1.0, x.dtype), entries)


def _has_few_positions(x: Value) -> bool:
    shape = x.type.max_shape
    return math.prod(shape[:-1]) < _FEW_POSITIONS and math.prod(shape) >= _LONG_ROW


def _fuses_rescale(x: Value) -> bool:
    """Return whether Vela fuses a rescale into the operator that computes this int32 value."""
    node = x.producer
    if not node or not x.only_user:
        return False
    if Trait.ELEMENTWISE not in node.op.traits:
        return node.op is not ops.rescale and Trait.MOVEMENT not in node.op.traits
    widenings = [operand.made_by(ops.rescale) for operand in node.inputs if not operand.is_constant]
    return all(each and each.inputs[0].dtype in ops.SUM_TYPES for each in widenings)
