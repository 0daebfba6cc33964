"""Exact rewrites of the integer operators that the NPU supports but runs slowly."""

import math

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes import Replacement, fold_columns_into_channels, rewrite
from lowerdeck.passes.integer import rescale
from lowerdeck_ethosu.rules import BRICK, LONGEST_AXIS, LONGEST_SHIFT, can_transpose

_LONG_ROW = 64
_SHALLOW_INPUT = 4
_FEW_POSITIONS = 4


@rewrite(ops.integer_conv)
def fold_stem(b: Builder, node: Node) -> Replacement:
    """Fold pairs of columns into the channels, in a stride-2 convolution with few channels.

    That is a reshape, so it costs nothing.
    """
    (x, weight, _), attrs = node.inputs, node.attrs
    _, _, width, depth = x.type.max_shape
    is_plain = attrs.groups == 1 and set(attrs.dilation) == {1} and weight.is_constant
    if not is_plain or attrs.stride[1] != 2 or depth > _SHALLOW_INPUT or width % 2:
        return None
    return fold_columns_into_channels(b, node, attrs.zero_point, attrs.weight_zero_point)


@rewrite(ops.integer_conv)
def fold_untransposed_stem(b: Builder, node: Node) -> Replacement:
    """Apply `fold_stem` unless the input comes from a transpose.

    After a transpose, the fold takes more cycles on U85. It still saves SRAM, since pixels are
    padded to 16 channels, so `fold_stem` itself applies if the user asks for little SRAM.
    """
    return None if node.inputs[0].made_by(ops.transpose) else fold_stem.function(b, node)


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
        product = _times_one(b, x, attrs.input_zero_point)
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
    return b.table(rescale(b, _times_one(b, x, 0), 1.0, x.dtype), entries)


def _has_few_positions(x: Value) -> bool:
    shape = x.type.max_shape
    return math.prod(shape[:-1]) < _FEW_POSITIONS and math.prod(shape) >= _LONG_ROW


def _times_one(b: Builder, x: Value, zero_point: int) -> Value:
    return b.mul(rescale(b, x, 1.0, torch.int32, zero_point), 1)


def _fuses_rescale(x: Value) -> bool:
    """Return whether Vela fuses a rescale into the operator that computes this int32 value."""
    node = x.producer
    if not node or not x.only_user:
        return False
    if Trait.ELEMENTWISE not in node.op.traits:
        return node.op is not ops.rescale and Trait.MOVEMENT not in node.op.traits
    widenings = [operand.made_by(ops.rescale) for operand in node.inputs if not operand.is_constant]
    return all(each and each.inputs[0].dtype in ops.SUM_TYPES for each in widenings)
