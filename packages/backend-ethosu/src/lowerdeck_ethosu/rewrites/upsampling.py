"""Rewrites that enlarge an image in one pass of the NPU, or in none."""

import math
from collections.abc import Callable, Sequence

import torch

from lowerdeck.ir import Builder, Node, Op, Value, ops
from lowerdeck.passes import Replacement, Rewrite, rewrite
from lowerdeck.passes.integer import (
    Fixed,
    as_quantized,
    as_signed,
    convolve,
    quant_of,
    quantized_rewrite,
    rescale,
    stored_integers,
)
from lowerdeck_ethosu import operators
from lowerdeck_ethosu.rules import BRICK, LONGEST_AXIS

_LONGEST_RESIZED_SIDE = (1 << 14) - 1
_LARGEST_FACTOR = 16
_MOST_PHASES = 64
_MOST_BLOCK_ROWS = 4
_LEAST_FRACTION_BITS = 4
_SHORTEST_PHASED_SIDE = 4
_HALF_BRICK = BRICK // 2


def u55_repeats(height: int, factors: tuple[int, int]) -> bool:
    """Return whether U55 and U65 can repeat pixels so. They only double both axes at once."""
    return factors[1] in (2, 4, 8) and (factors[0] == factors[1] or factors[0] == height == 1)


def u85_repeats(height: int, factors: tuple[int, int]) -> bool:
    """Return whether U85 can repeat pixels by these factors."""
    return max(factors) <= _LARGEST_FACTOR


def nearest_by_resize(can_repeat: Callable[[int, tuple[int, int]], bool]) -> Rewrite:
    """Return the rewrite of nearest upsampling, for an NPU that `can_repeat` describes."""

    @rewrite(ops.broadcast)
    def repeats_by_resize(b: Builder, node: Node) -> Replacement:
        """Run the broadcasts that repeat an image's rows and columns as one resize.

        Vela makes a copy for each repeat of a broadcast, and one more to concatenate the result.
        """
        if node.output.dtype not in ops.SUM_TYPES or not (found := _repeated_image(node)):
            return None
        x, (height, width, depth), factors = found
        is_small = max(height * factors[0], width * factors[1]) <= _LONGEST_RESIZED_SIDE
        if height * width == 1 or depth > LONGEST_AXIS:
            return None
        if not is_small or not can_repeat(height, factors):
            return None
        image = b.reshape(x, (1, height, width, depth))
        repeated = b.apply(operators.repeat_pixels, image, factors=factors)
        return b.reshape(repeated, node.output.shape)

    return repeats_by_resize


def _repeated_image(node: Node) -> tuple[Value, tuple[int, int, int], tuple[int, int]] | None:
    """If a broadcast completes an upsampling, return the image, its shape and the two factors."""
    (x,), last = node.inputs, _repetition(node)
    if not last or any(reader.op is ops.broadcast for reader in _readers(node.output)):
        return None
    runs, count, length = last
    views = _sole_producers(x, ops.reshape)
    source = views[0].inputs[0] if views else x
    earlier = source.made_by(ops.broadcast) if source.only_user else None
    if not earlier or not (first := _repetition(earlier)):
        # A signal is an image of one row. A resize is slow on few channels.
        return (x, (1, runs, length), (1, count)) if length >= _HALF_BRICK else None
    first_runs, first_count, first_length = first
    if first_length % length == 0:
        shape = first_runs, first_length // length, length
        return earlier.inputs[0], shape, (first_count, count)
    if length % (first_count * first_length) == 0:
        return earlier.inputs[0], (runs, first_runs // runs, first_length), (count, first_count)
    return None


def _repetition(broadcast: Node) -> tuple[int, int, int] | None:
    """If a broadcast has one new axis, return the runs it repeats, how often, and their length."""
    old, new = broadcast.inputs[0].type.max_shape, broadcast.output.type.max_shape
    axes = [axis for axis, size in enumerate(new) if size != old[axis]]
    if len(axes) != 1:
        return None
    return math.prod(new[: axes[0]]), new[axes[0]], math.prod(new[axes[0] + 1 :])


def _readers(x: Value) -> list[Node]:
    while x.only_user and x.only_user.op is ops.reshape:
        x = x.only_user.output
    return list(x.users)


def u85_interpolates(node: Node) -> bool:
    """Return whether a node is a bilinear resize that U85's own resize runs fastest.

    That can only divide by a power of two. It also idles on few channels, where matrix products
    win if their result is wanted in planes.
    """
    if node.op is not ops.resize_bilinear:
        return False
    (batch, *old, depth), new = node.inputs[0].type.max_shape, node.output.type.max_shape[1:3]
    if (
        batch != 1
        or math.prod(old) == 1
        or max(new) > _LONGEST_RESIZED_SIDE
        or depth > LONGEST_AXIS
    ):
        return False
    if depth < _HALF_BRICK and any(user.op is ops.transpose for user in node.output.users):
        return False
    grids = (ops.sampling(*sizes, node.attrs.align_corners) for sizes in zip(old, new, strict=True))
    return all(
        phases.bit_count() == 1 and 0 < step <= phases <= _MOST_PHASES for phases, step, _ in grids
    )


@quantized_rewrite(ops.resize_bilinear)
def bilinear_by_resize(b: Builder, node: Node) -> Replacement:
    """Interpolate with U85's resize, which cannot change the scale.

    An operand on another scale is first brought to a finer one in 16 bits, from which a shift leads
    to the result's.
    """
    x, result = Fixed.of(b, node.inputs[0]), as_signed(quant_of(node.output))
    if not u85_interpolates(node) or x.value.dtype not in ops.SUM_TYPES:
        return None
    gain = ops.resize_gain(x.value.type.max_shape[1:3], **vars(node.attrs))
    if as_signed(quant_of(node.inputs[0])) == result:
        # The weights add up to 1, so the zero point passes through.
        sums = b.integer_resize(x.value, **vars(node.attrs))
        return x.with_value(rescale(b, sums, 1 / gain, result.dtype)).to(quant_of(node.output))
    most = torch.iinfo(torch.int16).max
    fraction_bits = math.floor(math.log2(most * result.scale / (x.bound * x.scale)))
    if result.dtype != torch.int8 or fraction_bits < _LEAST_FRACTION_BITS:
        return None
    fine = x.at(result.scale / 2**fraction_bits, torch.int16)
    sums = b.integer_resize(fine.value, **vars(node.attrs))
    return Fixed(b, sums, fine.scale / gain, fine.bound * gain).to(quant_of(node.output))


@quantized_rewrite(ops.resize_bilinear)
def bilinear_by_phases(b: Builder, node: Node) -> Replacement:
    """Enlarge an image by whole factors, with a depthwise convolution for each pixel of a block.

    Every such pixel is a fixed mix of a 2 by 2 window, once the image's edges are repeated.
    """
    x, result = Fixed.of(b, node.inputs[0]), quant_of(node.output)
    (batch, height, width, depth), size = x.value.type.max_shape, node.output.type.max_shape[1:3]
    factors = size[0] // height, size[1] // width
    is_whole = size == (factors[0] * height, factors[1] * width) and not node.attrs.align_corners
    if not is_whole or not 1 < min(factors) <= max(factors) <= _MOST_BLOCK_ROWS:
        return None
    is_large = depth >= _HALF_BRICK and min(height, width) >= _SHORTEST_PHASED_SIDE
    if batch != 1 or not is_large or x.value.dtype != torch.int8 or result.dtype != torch.int8:
        return None
    padded = x.value
    for axis, length in ((1, height), (2, width)):
        first, last = (b.narrow(padded, axis, start, 1) for start in (0, length - 1))
        padded = b.concat(first, padded, last, axis=axis)

    def pixel(row: tuple[int, torch.Tensor], column: tuple[int, torch.Tensor]) -> Value:
        (top, row_weights), (left, column_weights) = row, column
        window = b.slice(
            padded,
            starts=(0, top, left, 0),
            sizes=(1, height + 1, width + 1, depth),
            steps=(1,) * 4,
        )
        weights = torch.outer(row_weights, column_weights)
        sums = convolve(x.with_value(window), weights.expand(depth, 2, 2)[..., None], groups=depth)
        return stored_integers(b, sums.times(1 / int(weights.sum())).to(result))

    rows, columns = map(_phases, factors)
    strips = (b.concat(*(pixel(row, column) for column in columns), axis=3) for row in rows)
    return as_quantized(b, b.reshape(b.concat(*strips, axis=2), node.output.shape), result)


def _phases(factor: int) -> list[tuple[int, torch.Tensor]]:
    """For each pixel of a block, return its window's start in a padded axis, and its weights."""
    total = 2 * factor
    positions = (divmod(factor + 1 + 2 * phase, total) for phase in range(factor))
    return [(start, torch.tensor([total - share, share])) for start, share in positions]


def depth_to_space_by_rows(least_channels: int) -> Rewrite:
    """Return the rewrite of a pixel shuffle that has `least_channels` or more in a block's row."""

    @rewrite(ops.transpose)
    def convolve_each_row_of_blocks(b: Builder, node: Node) -> Replacement:
        """Spread a convolution's channels over blocks of pixels without moving them.

        A strided transposed convolution and a pixel shuffle end that way. Each row of a block gets
        a convolution of its own. Vela has these write side by side, which is the enlarged image.
        If the result is channels-first, a plain transpose follows, which U85 runs far faster than
        one that also interleaves the pixels.
        """
        moves = [*_sole_producers(node.inputs[0], ops.reshape, ops.transpose), node]
        x = moves[0].inputs[0]
        layer = _sole_producers(x, ops.integer_conv, ops.rescale, ops.clamp, ops.table)
        starts = [index for index, each in enumerate(layer) if each.op is ops.integer_conv]
        if not starts or x.rank != 4 or x.shape[0] != 1:
            return None
        conv, *later = layer = layer[starts[-1] :]
        has_constants = all(each.is_constant for step in layer for each in step.inputs[1:])
        if not has_constants or not later or conv.attrs.groups != 1:
            return None
        places = _places_after(moves, x.type.max_shape)
        # A channels-first result has as many planes as its first long axis.
        leading = next((size for size in node.output.type.max_shape if size > 1), 1)
        for planes in (1,) if _is_transposed_later(node.output) else (1, leading):
            rows = _channels_by_row(x.type.max_shape, places.view(planes, -1).T.flatten())
            if rows is not None and rows.shape[1] >= least_channels and rows.shape[1] % planes == 0:
                return b.reshape(_by_rows(b, layer, rows, planes), node.output.shape)
        return None

    return convolve_each_row_of_blocks


def _sole_producers(x: Value, *kinds: Op) -> list[Node]:
    """Return the run of such nodes that ends in `x`, in order. Each result has only one reader."""
    run = []
    while x.only_user and (node := x.made_by(*kinds)):
        run.append(node)
        x = node.inputs[0]
    return run[::-1]


def _is_transposed_later(x: Value) -> bool:
    """Return whether a value only goes on to another transpose, which then ends the shuffle."""
    while (user := x.only_user) and user.op is ops.reshape:
        x = user.output
    return bool(user and user.op is ops.transpose)


def _by_rows(b: Builder, layer: Sequence[Node], rows: torch.Tensor, planes: int) -> Value:
    """Compute a layer for the channels of each row of a block, and split the image into planes."""
    joined = b.concat(*(_for_channels(b, layer, channels) for channels in rows), axis=2)
    if planes == 1:
        return joined
    (_, height, width, _), (block_rows, length) = layer[-1].output.shape, rows.shape
    image = b.reshape(joined, (1, height * block_rows, width * length // planes, planes))
    return b.transpose(image, (0, 3, 1, 2))


def _for_channels(b: Builder, layer: Sequence[Node], channels: torch.Tensor) -> Value:
    """Compute some output channels of a convolution and of the operators that follow it."""

    def chosen(parameter: Value) -> Value:
        assert parameter.data is not None
        return b.constant(parameter.data[channels]) if len(parameter.data) > 1 else parameter

    x = layer[0].inputs[0]
    for node in layer:
        parameters = node.inputs[1:]
        x = b.like(node, x, *(parameters if node.op is ops.table else map(chosen, parameters)))
    return x


def _places_after(moves: Sequence[Node], shape: tuple[int, ...]) -> torch.Tensor:
    """Return where each element of the moves' flattened result was in their flattened input."""
    places = torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)
    for move in moves:
        places = move.op.reference(places, **vars(move.attrs))
    return places.flatten()


def _channels_by_row(shape: tuple[int, ...], places: torch.Tensor) -> torch.Tensor | None:
    """If `places` spread an image's channels over blocks of pixels, return a block's, by row."""
    _, height, width, depth = shape
    # The first row of the first block ends where another pixel's channels begin.
    length = int((places[:depth] < depth).cumprod(0).sum())
    if depth % length or not 1 < depth // length <= _MOST_BLOCK_ROWS:
        return None
    pixels = torch.arange(0, len(places), depth).reshape(height, 1, width, 1)
    channels = places.reshape(height, depth // length, width, length) - pixels
    rows = channels[0, :, 0]
    return rows if (channels == rows[:, None]).all() and rows.max() < depth else None
