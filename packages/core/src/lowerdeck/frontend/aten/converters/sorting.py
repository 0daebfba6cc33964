"""Sorting, medians, searches in sorted data, and histograms."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless
from lowerdeck.frontend.symbolic.assertions import require
from lowerdeck.frontend.symbolic.data_sizes import size_from
from lowerdeck.ir import Builder, TensorType, Value

_aten = torch.ops.aten
# The most roundings that can occur in computing a bin from an offset and back again.
_ROUNDINGS = 4


def sorted_along(b: Builder, x: Value, axis: int, descending: bool = False) -> Sequence[Value]:
    """Return sorted values and their indices. The sort is stable, as PyTorch's is on short axes."""
    if not x.rank:
        return x, b.constant(0)
    numbers = b.cast(x, torch.uint8) if x.dtype == torch.bool else x
    types = [numbers.type, TensorType(torch.int64, x.shape)]
    values, indices = b.call(
        _aten.sort.stable, numbers, True, axis % x.rank, descending, types=types
    )
    return b.cast(values, x.dtype), indices


@converts("sort.default", "sort.stable")
def sort(
    b: CallBuilder, x: Value, *args: Any, stable: bool | None = None, **kwargs: Any
) -> Sequence[Value]:
    return sorted_along(b, x, *(args or kwargs.values()))


@converts("kthvalue.default")
def kth_value(b: CallBuilder, x: Value, k: int, axis: int, keepdim: bool) -> list[Value]:
    x = b.with_rank(x, max(x.rank, 1))
    picked = (b.narrow(each, axis_of(x, axis), k - 1, 1) for each in sorted_along(b, x, axis))
    return [b.reshape(each, b.result.shape) for each in picked]


def _gather(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    types = [x.type.with_shape(indices.shape)]
    return b.call(_aten.gather.default, x, axis, indices, False, types=types)[0]


def _register_median(name: str, skips_nan: bool) -> None:
    @converts(f"{name}.dim")
    def along_axis(b: CallBuilder, x: Value, axis: int, keepdim: bool) -> list[Value]:
        decline_unless(0 not in x.shape)
        x = b.with_rank(x, max(x.rank, 1))
        axis = axis_of(x, axis)
        # NaNs sort last, so the count of other numbers is the index of the first NaN.
        numbers = b.sum(b.cast(b.equal(x, x), torch.int64), axes=[axis])
        index = b.floor_div(b.maximum(b.sub(numbers, 1), 0), 2)
        index = index if skips_nan else b.where(b.less(numbers, x.shape[axis]), numbers, index)
        return [
            b.reshape(_gather(b, y, axis, index), b.result.shape) for y in sorted_along(b, x, axis)
        ]

    converts(f"{name}.default")(lambda b, x: along_axis(b, b.flatten(x), 0, False)[0])


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@converts("searchsorted.Tensor")
def searchsorted(
    b: CallBuilder,
    boundaries: Value,
    x: Value,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    places = _places_among(b, boundaries, x, right or side == "right")
    return b.reshape(places, b.result.shape)


def _places_among(b: CallBuilder, boundaries: Value, x: Value, right: bool) -> Value:
    """Find each element's place by counting the boundaries above it, which needs no `sorter`.

    No boundary is above NaN, so NaN sorts last, as in PyTorch.
    """
    dtype = torch.promote_types(boundaries.dtype, x.dtype)
    elements = b.cast(b.flatten(x) if boundaries.rank == 1 else x, dtype)
    compare = b.less if right else b.less_equal
    is_above = compare(
        b.unsqueeze(elements, elements.rank),
        b.unsqueeze(b.cast(boundaries, dtype), boundaries.rank - 1),
    )
    count = b.sum(b.promote(is_above), axes=[is_above.rank - 1])
    return b.sub(boundaries.shape[-1], count)


@converts("bucketize.Tensor")
def bucketize(b: CallBuilder, x: Value, boundaries: Value, out_int32: bool, right: bool) -> Value:
    return searchsorted(b, boundaries, x, out_int32, right)


@converts("repeat_interleave.Tensor")
def repeated_positions(b: CallBuilder, counts: Value, output_size: int | None) -> Value:
    require(b, b.less_equal(0, counts), "`repeat_interleave` got a negative count")
    total, size = b.sum(counts, axes=[0]), b.result.shape[0]
    if output_size is None:
        size = size_from(b, total)
    else:
        problem = "The counts of `repeat_interleave` do not add up to its output's size"
        require(b, b.equal(total, size), problem)
    return b.flatten(_places_among(b, b.cumsum(counts, axis=0), b.iota(size=size), right=True))


def _bin_starts(bins: int, span: torch.Tensor) -> torch.Tensor:
    """Return the least offset that PyTorch rounds into each bin, so that comparisons are exact."""
    numbers = torch.arange(bins, dtype=span.dtype)
    starts = numbers * span / bins * (1 - _ROUNDINGS * torch.finfo(span.dtype).eps)
    while (is_early := starts * bins / span < numbers).any():
        starts = torch.where(is_early, starts.nextafter(span), starts)
    return starts


@converts("histc.default")
def histogram(b: CallBuilder, x: Value, bins: int, low: float, high: float) -> Value:
    """Count the elements that reach each bin's start, and subtract the next bin's count."""
    decline_unless(low < high and x.dtype in (torch.float32, torch.float64))
    span = torch.tensor(high, dtype=x.dtype) - torch.tensor(low, dtype=x.dtype)
    elements = b.unsqueeze(b.flatten(x), 1)
    reaches = b.less_equal(b.constant(_bin_starts(bins, span)), b.sub(elements, low))
    is_counted = b.logical_and(reaches, b.less_equal(elements, high))
    totals = b.reshape(b.sum(b.cast(is_counted, torch.int64), axes=[0]), [bins])
    following = b.narrow(b.pad_axis(totals, 0, 0, 1), 0, 1, bins)
    return b.promote(b.sub(totals, following))
