"""Equivalent ways to compute a convolution. Each target decides where it needs one.

The functions that take a node accept `conv`, and any operator with the same attributes, such as
`integer_conv`. On integers, padding takes the value of the zero point.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, rewrite


def padded_input(b: Builder, node: Node, fill: float = 0) -> Value:
    """Return the input of a convolution or pool, with the node's padding added to it."""
    return b.pad(node.inputs[0], [(0, 0), *node.attrs.padding, (0, 0)], fill)


def pad_before_conv(b: Builder, node: Node, zero_point: int = 0) -> Value:
    """Compute a convolution as a `pad`, followed by the same convolution without padding."""
    no_padding = [(0, 0)] * len(node.attrs.padding)
    return b.like(node, padded_input(b, node, zero_point), *node.inputs[1:], padding=no_padding)


def crop_or_pad(b: Builder, x: Value, axis: int, length: int, fill: int) -> Value:
    """Give a static axis a new length, by cropping or padding its end."""
    size = x.type.max_shape[axis]
    return b.pad_axis(b.narrow(x, axis, 0, min(size, length)), axis, 0, max(length - size, 0), fill)


def sliced(b: Builder, x: Value, kept: Mapping[int, range]) -> Value:
    """Slice a static value, to the given positions along some of its axes."""
    axes = [kept.get(axis, range(size)) for axis, size in enumerate(x.type.max_shape)]
    sizes, steps = tuple(map(len, axes)), [each.step if len(each) > 1 else 1 for each in axes]
    if sizes == x.shape:
        return x
    return b.slice(x, starts=[each.start for each in axes], sizes=sizes, steps=steps)


def conv_at(b: Builder, node: Node, kept: Sequence[range], skips_gaps: bool) -> Value | None:
    """Compute a static convolution at these positions of each spatial axis, from the part of its
    input that they read. Return None if that changes nothing, or if they read only padding.

    With `skips_gaps`, a strided slice also drops the inputs that lie between all the windows' taps.
    """
    (x, weight, *_), attrs = node.inputs, node.attrs
    stride, padding, dilation = list(attrs.stride), list(attrs.padding), list(attrs.dilation)
    read = {}
    for axis, outputs in enumerate(kept):
        size, taps = x.type.max_shape[axis + 1], weight.type.max_shape[axis + 1]
        step = stride[axis] * outputs.step if len(outputs) > 1 else 0
        spacing = dilation[axis] if taps > 1 else 0
        gap = max(math.gcd(step, spacing), 1) if skips_gaps else 1
        if len(outputs) == node.output.shape[axis + 1] and (gap == 1 or taps == 1):
            continue
        first = outputs.start * stride[axis] - padding[axis][0]
        covered = range(first, first + (len(outputs) - 1) * step + (taps - 1) * spacing + 1, gap)
        before = len(range(first, 0, gap))
        inside = read[axis + 1] = covered[before : len(range(first, size, gap))]
        if not inside:
            return None
        padding[axis] = before, len(covered) - before - len(inside)
        stride[axis], dilation[axis] = step // gap or 1, spacing // gap or 1
    if not read:
        return None
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return b.like(node, sliced(b, x, read), *node.inputs[1:], **geometry)


def align_to_blocks(
    b: Builder,
    node: Node,
    blocks: Mapping[int, int],
    zero_point: int = 0,
    weight_zero_point: int = 0,
) -> tuple[Value, Value, dict[str, Any]]:
    """Prepare an ungrouped convolution with a constant filter for a space-to-depth transform.

    `blocks` maps static spatial axes to block sizes that divide their strides. Return the input
    and the filter, both padded to whole blocks, and the attributes that give the same result once
    the caller has moved each block of both into the channels.
    """
    x, weight = node.inputs[:2]
    assert weight.data is not None
    filters, attrs = weight.data, node.attrs
    stride, padding, dilation = list(attrs.stride), list(attrs.padding), list(attrs.dilation)
    for axis, block in blocks.items():
        # Extra taps with a weight of zero make the window begin and end on block boundaries.
        before = padding[axis - 1][0]
        lead = -before % block
        filters = _spread_taps(filters, axis, lead, dilation[axis - 1], block, weight_zero_point)
        last_start = (node.output.type.max_shape[axis] - 1) * stride[axis - 1] - before - lead
        covered = last_start + filters.shape[axis]
        length = math.ceil(min(x.type.max_shape[axis], covered) / block) * block
        x = crop_or_pad(b, x, axis, length, zero_point)
        stride[axis - 1] //= block
        padding[axis - 1] = (before + lead) // block, (covered - length) // block
        dilation[axis - 1] = 1
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return x, Value.constant(filters, weight.name, weight.quant), geometry


def _spread_taps(
    filters: torch.Tensor, axis: int, start: int, dilation: int, block: int, fill: int
) -> torch.Tensor:
    """Place a filter's taps `dilation` apart from `start`, on an axis of whole blocks."""
    stop = start + (filters.shape[axis] - 1) * dilation + 1
    shape = list(filters.shape)
    shape[axis] = math.ceil(stop / block) * block
    return filters.new_full(shape, fill).slice_scatter(filters, axis, start, stop, dilation)


def fold_columns_into_channels(
    b: Builder, node: Node, zero_point: int = 0, weight_zero_point: int = 0
) -> Value:
    """Compute a strided convolution with the columns of each stride read as one pixel.

    This is only a reshape of a channels-last input. It speeds up a network's first convolution
    (its stem), whose few channels leave most of a vector unit idle. The convolution must be
    ungrouped, with a constant filter and a static width.
    """
    axis, count = node.output.rank - 2, node.attrs.stride[-1]
    x, weight, geometry = align_to_blocks(b, node, {axis: count}, zero_point, weight_zero_point)

    def folded(value: Value) -> Value:
        *leading, width, channels = value.shape
        return b.reshape(value, (*leading, width // count, count * channels))

    return b.like(node, folded(x), folded(weight), *node.inputs[2:], **geometry)


@rewrite(ops.conv_transpose)
def conv_transpose_by_phases(b: Builder, node: Node) -> Replacement:
    """Rewrite a strided transposed convolution as one `conv` whose channels hold every phase of the
    stride, and a transpose that interleaves those phases.

    Unlike `conv_transpose_by_conv`, this multiplies no inserted zeros.
    """
    return _by_phases(b, node) if node.attrs.groups == 1 else None


@rewrite(ops.conv_transpose)
def grouped_conv_transpose_by_phases(b: Builder, node: Node) -> Replacement:
    """Rewrite a strided transposed convolution with groups as one grouped `conv` whose channels
    hold every phase of the stride, and a transpose that interleaves those phases.
    """
    return _by_phases(b, node) if node.attrs.groups > 1 else None


def _by_phases(b: Builder, node: Node) -> Replacement:
    (x, weight, bias), attrs, groups = node.inputs, node.attrs, node.attrs.groups
    is_static_image = x.rank == 4 and x.dtype == torch.float32 and x.type.is_static
    is_plain = set(attrs.dilation) == {1} and max(attrs.stride) > 1
    if not is_static_image or not is_plain or weight.data is None or bias.data is None:
        return None
    (rows, columns), (outputs, height, width, _) = attrs.stride, weight.data.shape
    filters = F.pad(weight.data, (0, 0, 0, -width % columns, 0, -height % rows))
    filters = filters.unflatten(2, (-1, columns)).unflatten(1, (-1, rows)).flip(1, 3)
    filters = filters.unflatten(0, (groups, -1)).permute(0, 3, 5, 1, 2, 4, 6).flatten(0, 3)

    # Each pixel of the `conv` gives one block of the uncropped result. The padding makes the
    # blocks reach the end of the part that is kept.
    crops, sizes = [before for before, _ in attrs.padding], node.output.type.max_shape[1:3]
    axes = zip(filters.shape[1:3], crops, sizes, attrs.stride, x.type.max_shape[1:3], strict=True)
    padding = [
        (taps - 1, max(math.ceil((crop + size) / stride) - length, 0))
        for taps, crop, size, stride, length in axes
    ]
    phases = b.conv(
        x,
        Value.constant(filters, weight.name),
        Value.constant(
            bias.data.reshape(groups, -1).repeat(1, rows * columns).flatten(), bias.name
        ),
        stride=(1, 1),
        padding=padding,
        dilation=(1, 1),
        groups=groups,
    )
    batch, height, width, _ = phases.type.max_shape
    if groups > 1:
        split = b.reshape(
            phases, (batch * height * width, groups, rows * columns, outputs // groups)
        )
        phases = b.swap_axes(split, 1, 2)
    strips = b.reshape(phases, (batch * height, width, rows, columns * outputs))
    strips = strips if rows == 1 else b.swap_axes(strips, 1, 2)
    whole = b.reshape(strips, (batch, height * rows, width * columns, outputs))
    return b.narrow(b.narrow(whole, 1, crops[0], sizes[0]), 2, crops[1], sizes[1])
