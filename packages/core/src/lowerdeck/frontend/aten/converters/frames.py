"""`unfold`, `im2col` and their reverses, which cut data into overlapping frames and sum them."""

import functools
from collections.abc import Sequence

from lowerdeck.frontend.aliasing import View
from lowerdeck.frontend.aten.converters.convolution import Sizes
from lowerdeck.frontend.aten.registry import (
    CallBuilder,
    axis_of,
    converts,
    decline_unless,
    per_axis,
    static,
    views,
)
from lowerdeck.ir import Builder, Dim, Value, dims, with_size

_MOST_SLICES = 64


def _frames(b: Builder, x: Value, axis: int, count: Dim, window: Dim, step: Dim) -> Value:
    """Cut an axis into overlapping frames, which gives it the two sizes [count, window].

    The axis is reshaped into rows of one step each, so that a frame is a few consecutive rows.
    """
    rows = -(-window // step)
    if not (isinstance(rows, int) and isinstance(step, int) and 0 < rows <= _MOST_SLICES):
        indices = b.add(b.unsqueeze(b.mul(b.iota(size=count), step), 1), b.iota(size=window))
        return b.take(x, indices, axis=axis)
    needed = (count + rows - 1) * step
    missing = min(dims.upper(needed - x.shape[axis]), dims.upper(rows * step - window))
    signal = b.narrow(b.pad_axis(x, axis, 0, max(missing, 0)), axis, 0, needed)
    folded = b.reshape(signal, with_size(x.shape, axis, count + rows - 1, step))
    parts = (
        b.narrow(
            b.narrow(folded, axis, row, count), axis + 1, 0, dims.minimum(step, window - row * step)
        )
        for row in range(rows)
    )
    return b.concat(*parts, axis=axis + 1)


def _overlap_add(b: Builder, frames: Value, axis: int, step: int, length: Dim) -> Value:
    """Reverse `_frames`: sum the frames of two axes [count, window] into one axis of `length`."""
    count, window = frames.shape[axis], static(frames.shape[axis + 1])
    rows = -(-window // step)
    whole = b.pad_axis(frames, axis + 1, 0, rows * step - window)
    shifted = (
        b.pad_axis(b.narrow(whole, axis + 1, row * step, step), axis, row, rows - 1 - row)
        for row in range(rows)
    )
    signal = b.flatten(functools.reduce(b.add, shifted), axis, axis + 2)
    missing = dims.upper(length - (count + rows - 1) * step)
    return b.narrow(b.pad_axis(signal, axis, 0, max(missing, 0)), axis, 0, length)


@views("unfold")
def unfold(b: CallBuilder, x: Value, axis: int, window: Dim, step: Dim) -> View:
    if not x.rank:
        return View(lambda b, parent: b.narrow(b.flatten(parent), 0, 0, window))
    axis = axis_of(x, axis)
    count = b.result.shape[axis]
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return View(lambda b, parent: b.transpose(_frames(b, parent, axis, count, window, step), order))


@converts("unfold_backward")
def overlap_add(
    b: CallBuilder, frames: Value, shape: Sequence[Dim], axis: int, window: int, step: int
) -> Value:
    """Convert the overlap-add with which torch's decomposition of `istft` ends."""
    decline_unless(shape)
    axis %= len(shape)
    order = [*range(axis + 1), len(shape), *range(axis + 1, len(shape))]
    return b.broadcast(_overlap_add(b, b.transpose(frames, order), axis, step, shape[axis]), shape)


def _geometry(*arguments: Sizes) -> list[tuple[int, ...]]:
    """Regroup the arguments of `im2col` into one tuple for the height and one for the width."""
    return list(zip(*(per_axis(argument, 2) for argument in arguments), strict=True))


@converts("im2col")
def image_to_columns(b: CallBuilder, x: Value, *geometry: Sizes) -> Value:
    x = b.flatten(x, 0, x.rank - 2)
    # From [planes, height, width] to [planes, taps down, taps across, rows, columns].
    for done, (window, dilation, padding, stride) in enumerate(_geometry(*geometry)):
        axis = 1 + 2 * done
        x = b.pad_axis(x, axis, padding, padding)
        count = (x.shape[axis] - (window - 1) * dilation - 1) // stride + 1
        x = b.stack(
            (b.narrow(x, axis, i * dilation, count, stride) for i in range(window)), 1 + done
        )
    return b.reshape(x, b.result.shape)


@converts("col2im")
def columns_to_image(b: CallBuilder, x: Value, size: Sequence[Dim], *geometry: Sizes) -> Value:
    axes, sizes = _geometry(*geometry), b.result.shape[-2:]
    counts = [
        (whole + 2 * padding - (window - 1) * dilation - 1) // stride + 1
        for whole, (window, dilation, padding, stride) in zip(sizes, axes, strict=True)
    ]
    x = b.reshape(x, (dims.product(b.result.shape[:-2]), axes[0][0], axes[1][0], *counts))
    x = b.transpose(x, (0, 3, 1, 4, 2))
    for axis, (window, dilation, padding, stride) in enumerate(axes, start=1):
        spread = b.pad_axis(b.unsqueeze(x, axis + 2), axis + 2, 0, dilation - 1)
        taps = b.narrow(
            b.flatten(spread, axis + 1, axis + 3), axis + 1, 0, (window - 1) * dilation + 1
        )
        whole = sizes[axis - 1]
        x = b.narrow(_overlap_add(b, taps, axis, stride, whole + 2 * padding), axis, padding, whole)
    return b.reshape(x, b.result.shape)
