"""Rewrites of the lookups, divisions and shifts that an NPU has no instruction for."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, fits, rewrite, uniform
from lowerdeck.passes.integer import Fixed
from lowerdeck_ethosu.rewrites.products import along_axis
from lowerdeck_ethosu.rules import LONGEST_SHIFT

_FEW_RUNS = 16
_LARGEST_MATRIX = 1 << 20


@rewrite(ops.take)
def take_by_matrix(b: Builder, node: Node) -> Replacement:
    """Rewrite a lookup by constant indices as a product with a one-hot matrix, if it would take
    more than 16 slices.
    """
    (x, indices), axis = node.inputs, node.attrs.axis
    if indices.data is None or x.dtype not in ops.SUM_TYPES:
        return None
    positions, length = indices.data.flatten().long(), x.type.max_shape[axis]
    is_worthwhile = int((positions.diff() != 1).sum()) >= _FEW_RUNS
    is_in_range = positions.min() >= 0 and positions.max() < length
    if not is_worthwhile or not is_in_range or len(positions) * length > _LARGEST_MATRIX:
        return None
    taken = along_axis(
        Fixed(b, x, 1.0, -torch.iinfo(x.dtype).min),
        axis,
        torch.nn.functional.one_hot(positions, length),
        lambda sums: sums.at(1.0, x.dtype),
    )
    return b.reshape(taken.value, node.output.shape)


@rewrite(ops.mul_shift)
def long_shift_in_two(b: Builder, node: Node) -> Replacement:
    """Split a shift by more than 31 bits into two shifts."""
    rest = node.attrs.shift - LONGEST_SHIFT
    return (
        b.shift_right(b.like(node, *node.inputs, shift=LONGEST_SHIFT), rest) if rest > 0 else None
    )


@rewrite(ops.floor_div)
def floor_div_by_shift(b: Builder, node: Node) -> Replacement:
    """Divide by a constant power of two with a right shift, if the integers fit in int32."""
    x, divisor = node.inputs[0], uniform(node.inputs[1])
    if x.dtype not in (torch.int32, torch.int64) or x.shape != node.output.shape:
        return None
    if divisor is None or not 2 <= divisor <= 2**30 or int(divisor).bit_count() != 1:
        return None
    if not fits(x, torch.int32):
        return None
    # The shift rounds to nearest, so subtract a half first. The clamp changes no quotient.
    half = int(divisor) // 2
    lowered = b.sub(b.clamp(b.cast(x, torch.int32), low=half - 2**31), half)
    return b.cast(b.shift_right(lowered, half.bit_length()), x.dtype)
