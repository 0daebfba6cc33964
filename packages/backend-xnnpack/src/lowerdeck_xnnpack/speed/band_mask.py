"""Recognizes masks that leave each query one run of keys: causal ones, and sliding windows.

Such a mask follows from two numbers for each query, so it need not be computed for a whole cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Dim, Value, dims, ops
from lowerdeck.passes import uniform

_LARGEST_INDEX = 1 << 23
"""Float32 is exact for indices up to this size, and for the sum of two."""


@dataclass(frozen=True)
class _Limit:
    """The index of each query's first or last visible key, which is `integers + offset`."""

    integers: Value
    offset: int
    is_last: bool


@dataclass(frozen=True)
class BandMask:
    """A mask that shows each query the keys within all of some limits."""

    limits: Sequence[_Limit]
    positions: int
    fill: float | None
    """The addend for a hidden key's score. It is None if the mask is boolean."""

    def ends(self, b: Builder) -> tuple[Value, Value]:
        """Return the indices of each query's first and last visible key, as float32[1, n, 1].

        The first is from 0 to the number of positions, and the last is less than that number.
        """
        first, last = (b.constant([[[float(end)]]]) for end in (0, self.positions - 1))
        for limit in self.limits:
            index = b.cast(
                b.reshape(limit.integers, (1, _elements(limit.integers), 1)), torch.float32
            )
            index = b.clamp(b.add(index, float(limit.offset)), -1.0, float(self.positions))
            first, last = (
                (first, b.minimum(last, index))
                if limit.is_last
                else (b.maximum(first, index), last)
            )
        return first, last


def find_band_mask(mask: Value) -> BandMask | None:
    """Return a mask's band, if all heads share it and it compares the keys' indices to integers."""
    positions, fill, hides = mask.type.max_shape[-1], None, False
    if mask.rank < 2 or any(size != 1 for size in mask.shape[:-2]) or positions > _LARGEST_INDEX:
        return None
    rows, mask = mask.shape[-2], _before_reshapes(mask)
    if choice := mask.made_by(ops.where):
        mask, if_true, if_false = choice.inputs
        hides = uniform(if_false) == 0
        shown, fill = map(uniform, (if_false, if_true) if hides else (if_true, if_false))
        if shown != 0 or fill is None or not choice.output.dtype.is_floating_point:
            return None
    limits = _limits(mask, hides, positions)
    if not limits or any(_elements(limit.integers) not in (1, rows) for limit in limits):
        return None
    return BandMask(limits, positions, fill)


def _limits(mask: Value, hides: bool, positions: int) -> list[_Limit] | None:
    """Return the limits of a boolean mask, which is true for the keys that it `hides` or shows."""
    node = _before_reshapes(mask).producer
    if not node or mask.shape[-1:] != (positions,):
        return None
    if node.op is ops.logical_not:
        return _limits(node.inputs[0], not hides, positions)
    if node.op is (ops.logical_or if hides else ops.logical_and):
        sides = [x for x in node.inputs if uniform(x) != (not hides)]
        parts = [_limits(x, hides, positions) for x in sides]
        return [x for part in parts for x in part or ()] if all(parts) else None
    if node.op not in (ops.less, ops.less_equal):
        return None
    # The negation of `a < b` is `b <= a`.
    smaller, larger = node.inputs[::-1] if hides else node.inputs
    margin = int((node.op is ops.less) != hides)
    for keys, other, is_last in ((smaller, larger, True), (larger, smaller, False)):
        if (start := _first_index(keys, positions)) is not None and other.shape[-1] == 1:
            return [_Limit(other, (-margin if is_last else margin) - start, is_last)]
    return None


def _first_index(keys: Value, positions: int) -> int | None:
    """Return the first of constant integers that count the positions along their last axis."""
    data = keys.data
    if data is None or data.is_floating_point() or not data.numel() == keys.shape[-1] == positions:
        return None
    start = int(data.flatten()[0])
    counts = torch.equal(data.flatten().long(), torch.arange(start, start + positions))
    return start if counts and abs(start) <= _LARGEST_INDEX else None


def _before_reshapes(x: Value) -> Value:
    """Return a value as it was before any reshapes that keep its last axis."""
    while (node := x.made_by(ops.reshape)) and node.inputs[0].shape[-1:] == x.shape[-1:]:
        x = node.inputs[0]
    return x


def _elements(x: Value) -> Dim:
    return dims.product(x.shape)
