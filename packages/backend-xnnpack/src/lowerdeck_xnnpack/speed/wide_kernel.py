"""Three ways to move a float convolution from the runtime's narrow matrix kernel to its wide one.

On x86 the runtime takes the narrow kernel wherever that leaves fewer lanes empty. The two compute
16 and 32 output channels with AVX-512, and 8 and 16 with AVX2. On Ice Lake the narrow one has half
to two thirds of the wide one's rate, which costs more than the empty lanes.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Value
from lowerdeck_xnnpack.speed import direct, tail
from lowerdeck_xnnpack.speed.cost import AVX2, NARROW_TILE, WIDE_TILE, Processor

_LEAST_PIXELS = 16
"""With fewer, reading the weights takes longer than the products on either kernel."""
_LEAST_PAIRED_COLUMNS = 3
"""With fewer columns in the window for each of the stride, a pair adds too many zero weights."""


def left_to_timing(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Return infinity, so that only timing picks a form. No cost model has figures for it."""
    return math.inf


def _has_many_pixels(shape: Sequence[int]) -> bool:
    return math.prod(shape[:3]) >= _LEAST_PIXELS


def can_run_indirectly(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution is pointwise, and its last channels cost it the wide kernel."""
    has_tail = tail.ends_in_narrow_tile(filters)
    return has_tail and not direct.has_window(filters, stride) and _has_many_pixels(shape)


def convolve_indirectly(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a pointwise convolution as a transposed one, which is the same operation.

    That runs on the indirect matrix kernel, which is narrow only for under 32 output channels.
    """
    if any(map(any, padding)):
        # Padding already selects that kernel.
        return direct.convolve(b, x, filters, bias, stride, padding)
    geometry = {"stride": stride, "padding": padding, "dilation": (1, 1), "groups": 1}
    return b.conv_transpose(x, b.constant(filters), bias, **geometry)


def can_fill_tile(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a few more channels would give a layer AVX-512's or AVX2's wide kernel."""
    wide, narrow = AVX2.tiles
    is_narrow_with_avx2 = 0 < filters[0] % wide <= narrow and not direct.has_window(filters, stride)
    is_narrow = filters[0] < WIDE_TILE or is_narrow_with_avx2
    return filters[0] > wide and is_narrow and _has_many_pixels(shape)


def _filled(outputs: int) -> int:
    wide, _ = AVX2.tiles
    return math.ceil(outputs / wide) * wide


def time_with_full_tile(
    shape: Sequence[int], filters: Sequence[int], stride: Sequence[int], processor: Processor
) -> float:
    """Estimate the time of `convolve_with_full_tile` for a convolution with this result shape."""
    if not processor.may_add_channels:
        return math.inf
    outputs = _filled(filters[0])
    layer = direct.time_of((*shape[:3], outputs), (outputs, *filters[1:]), stride, processor)
    return layer + processor.time_of_copies(math.prod(shape), math.prod(shape[:3]))


def convolve_with_full_tile(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution with a multiple of 16 output channels, and slice off the added ones."""
    assert bias.data is not None
    added = _filled(len(filters)) - len(filters)
    full = torch.cat([filters, filters.new_zeros(added, *filters.shape[1:])])
    y = direct.convolve(b, x, full, b.constant(F.pad(bias.data, (0, added))), stride, padding)
    return b.narrow(y, 3, 0, len(filters))


def can_pair(shape: Sequence[int], filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether two neighbouring pixels would fill a tile, and share most of their window."""
    fills_tile = 2 * filters[0] == WIDE_TILE or 2 * filters[0] <= NARROW_TILE
    is_wide = filters[2] >= _LEAST_PAIRED_COLUMNS * stride[1]
    return fills_tile and is_wide and shape[2] % 2 == 0 and _has_many_pixels(shape)


def convolve_pairs(
    b: Builder,
    x: Value,
    filters: torch.Tensor,
    bias: Value,
    stride: Sequence[int],
    padding: direct.Padding,
) -> Value:
    """Build a convolution that gives two neighbouring pixels as one, with twice the channels.

    Each pixel has weights of zero in the other's columns, which turn an infinity there into NaN.
    """
    assert bias.data is not None
    rows, step = stride
    paired = torch.cat([F.pad(filters, (0, 0, 0, step)), F.pad(filters, (0, 0, step, 0))])
    y = direct.convolve(b, x, paired, b.constant(bias.data.repeat(2)), (rows, 2 * step), padding)
    return b.reshape(y, (*y.shape[:2], 2 * y.shape[2], len(filters)))
