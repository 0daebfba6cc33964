"""Support rules that admit only the operators which Vela compiles correctly."""

import itertools
import math

import torch

from lowerdeck.backend import support_rule
from lowerdeck.ir import Node, Value, dtype_name, ops
from lowerdeck.passes import value_range
from lowerdeck.passes.integer import is_quantized_sum, may_exceed_int32
from lowerdeck_tosa import api as tosa

BRICK = 16
"""The NPU works on this many channels at once, so fewer leave it idle."""
LARGEST_STRIDE = 3
LONGEST_AXIS = 1 << 16
LONGEST_SHIFT = 31
MOST_AXES = 4
MOST_REPEATS = 16
DEEPEST_U55_ARGMAX = 127
DEEPEST_U85_ARGMAX = 1 << 15

_ON_IMAGES = (ops.integer_conv, ops.integer_conv_transpose, ops.max_pool)
_LARGEST_TRANSPOSED_BATCH = 16
_MOST_PADDING = 127
_NARROWER_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


@support_rule
def no_floats(node: Node) -> str | None:
    """Tensors are quantized, integers or booleans."""
    for value in (*node.inputs, *node.outputs):
        if value.dtype.is_floating_point:
            return f"one is {dtype_name(value.dtype)}"
    return None


def axes_allowed(node: Node) -> int:
    """Return how many axes a node's tensors may have.

    Vela unrolls the first of 4 axes, which takes quadratic memory and is sometimes miscompiled.
    """
    batches = (math.prod(x.type.max_shape[:-3]) for x in (*node.inputs, *node.outputs))
    return MOST_AXES if max(batches) == 1 or node.op in _ON_IMAGES else MOST_AXES - 1


@support_rule
def few_axes(node: Node) -> str | None:
    """Tensors have at most 4 axes. Except in convolutions and pools, a tensor with 4 has a first
    axis of size 1.
    """
    longest = max((*node.inputs, *node.outputs), key=lambda x: (x.rank, x.type.max_shape[:1]))
    return None if longest.rank <= axes_allowed(node) else f"one is {longest.type}"


@support_rule
def int64_fits(node: Node) -> str | None:
    """Each int64 is proved to fit in int32, or is only moved, added, compared or converted.

    The pass `emulate-int64` rewrites those operators in int32, so none is left when `legalize`
    checks this rule.
    """
    large = [x for x in (*node.inputs, *node.outputs) if may_exceed_int32(x)]
    if not large or is_quantized_sum(node) or _keeps_low_bits(node):
        return None
    return f"one here may reach {max(value_range(large[0]), key=abs)}"


def _keeps_low_bits(node: Node) -> bool:
    dtype = node.output.dtype
    return node.op is ops.cast and not node.output.quant and dtype in _NARROWER_INTEGERS


GENERAL = [no_floats, *tosa.RULES, few_axes, int64_fits]


@support_rule
def one_batch_axis(node: Node) -> str | None:
    """Both operands have one batch axis, of the same size."""
    left, right = node.inputs
    fits = left.rank == 3 and left.shape[0] == right.shape[0]
    return None if fits else f"they are {left.type} and {right.type}"


@support_rule
def strides_fit(node: Node) -> str | None:
    """Strides are at most 3."""
    stride = node.attrs.stride
    return None if max(stride) <= LARGEST_STRIDE else f"they are {list(stride)}"


@support_rule
def strides_fit_or_plain(node: Node) -> str | None:
    """Strides are at most 3, except in a convolution with one group."""
    return None if vars(node.attrs).get("groups") == 1 else strides_fit.check(node)


def covers_input(pool: Node) -> bool:
    """Return whether a pool has a single window, which is its whole input."""
    is_padded = any(map(any, pool.attrs.padding))
    return not is_padded and tuple(pool.attrs.window) == pool.inputs[0].shape[1:3]


@support_rule
def padding_fits(node: Node) -> str | None:
    """Padding is at most 127, and less than the dilated window's size."""
    attrs, window = node.attrs, node.inputs[1].type.max_shape[1:-1]
    axes = zip(attrs.padding, window, attrs.dilation, strict=True)
    fits = all(max(sides) <= min((taps - 1) * step, _MOST_PADDING) for sides, taps, step in axes)
    return None if fits else f"it is {attrs.padding}"


@support_rule
def channels_fit(node: Node) -> str | None:
    """The input has at most 65,536 channels."""
    channels = node.inputs[0].type.max_shape[-1]
    return None if channels <= LONGEST_AXIS else f"it reads {channels}"


@support_rule
def few_indices(node: Node) -> str | None:
    """There are at most 65,535 indices."""
    count = node.inputs[1].type.max_elements
    return None if count < LONGEST_AXIS else f"there are {count}"


@support_rule
def few_repeats(node: Node) -> str | None:
    """No axis is repeated more than 16 times."""
    sizes = zip(node.inputs[0].type.max_shape, node.output.type.max_shape, strict=True)
    most = max((new // old for old, new in sizes), default=1)
    return None if most <= MOST_REPEATS else f"one is repeated {most} times"


@support_rule
def shift_fits(node: Node) -> str | None:
    """The shift is at most 31 bits, since Vela rounds a longer one twice."""
    return None if node.attrs.shift <= LONGEST_SHIFT else f"it is {node.attrs.shift}"


def can_transpose(x: Value) -> bool:
    """Return whether Vela can transpose a tensor of this shape and type.

    With more than 3 axes, it swaps two at a time and merges all the others.
    """
    shape = list(itertools.dropwhile(lambda size: size == 1, x.type.max_shape)) or [1]
    if math.prod(shape[:-3]) > _LARGEST_TRANSPOSED_BATCH:
        return False
    longest = max(shape) if len(shape) <= 3 else math.prod(shape) // min(shape)
    return longest * (4 if x.dtype.itemsize > 2 else 1) <= LONGEST_AXIS


@support_rule
def axes_fit(node: Node) -> str | None:
    """No axis is longer than 65,536, or 16,384 for 32-bit data. With more than 3 axes, that limit
    holds for the product of all axes but the shortest, and the product of the axes before the last
    3 is at most 16.
    """
    return None if can_transpose(node.inputs[0]) else f"it is {node.inputs[0].type}"


@support_rule
def shallow_last_axis(node: Node) -> str | None:
    """The reduced axis is the last and is at most 127 long, and there are at most 3 axes apart from
    leading ones of size 1.
    """
    (x,), (axis,) = node.inputs, node.attrs.axes
    shape = x.type.max_shape
    fits = axis == x.rank - 1 and shape[axis] <= DEEPEST_U55_ARGMAX and math.prod(shape[:-3]) == 1
    return None if fits else f"it is over axis {axis} of {x.type}"


@support_rule
def depth_fits(node: Node) -> str | None:
    """The reduced axis is at most 32,768 long."""
    depth = node.inputs[0].type.max_shape[node.attrs.axes[0]]
    return None if depth <= DEEPEST_U85_ARGMAX else f"its length is {depth}"
