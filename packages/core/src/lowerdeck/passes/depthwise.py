"""Rewrites the depthwise convolutions that phones' runtimes have no kernel for as smaller ones.

Their depthwise kernels take at most 25 taps, and give one output channel for each input channel.
Any other filter runs as a dense convolution on each channel alone, which is over 20 times slower.

A filter with fewer taps than its kernel is filled up with zeros, which multiply neighbouring pixels
and so turn an infinity there into NaN. Where the input may be infinite, every part therefore fills
its kernel, and the parts overlap.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Graph, Node, Precision, Value, ops
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite
from lowerdeck.passes.special_values import is_globally_pooled, may_receive_infinity

_KERNEL_TAPS = (3, 4, 9, 25)
"""The sizes of the kernels. A filter takes as long as the smallest one that holds it."""
_ADDING_TAPS, _CROPPING_TAPS = 8, 4
"""The times to add a partial result and to crop the input, as numbers of taps."""
_MOST_MULTIPLIER = 4
"""With more outputs for each channel, the dense kernel fills enough of a vector to be as fast."""
_LEAST_GROUPS = 16
"""With fewer channels than this, splitting by outputs does not fill a vector either."""


@dataclass(frozen=True)
class _Span:
    """Evenly spaced taps along one axis of a filter."""

    taps: range
    padding: tuple[int, int]
    """The padding under which these taps read what they do in the whole filter. Negative crops."""

    @property
    def cropped(self) -> int:
        return -sum(min(side, 0) for side in self.padding)


_Part = tuple[_Span, _Span]
"""Some rows and some columns of a filter."""
_Rectangles = list[tuple[range, range]]


def split_depthwise(
    graph: Graph,
    choose: Callable[[str, Sequence[Node], Mapping[str, float]], str],
    may_grow: bool,
    assumes_finite: bool = False,
) -> None:
    """Split each depthwise convolution with over 25 taps, or with 2 to 4 outputs for each channel.

    Args:
        graph: The graph to rewrite, after any quantization.
        choose: The compilation's `choices.choose`, which picks one of the ways to split a filter.
        may_grow: Whether to split quantized filters too. The parts have float32 filters, since
            partial sums in 8 bits would lose accuracy.
        assumes_finite: Whether an infinite input may reach more results than in PyTorch.
    """
    convs = [
        node for node in graph if _lacks_kernel(node) and (may_grow or not node.inputs[1].quant)
    ]
    if not convs:
        return
    unnormalized = set() if assumes_finite else _unnormalized(graph)
    chosen: dict[Node, list[_Part]] = {}
    for conv in convs:
        x, window = conv.inputs[0], conv.inputs[1].type.max_shape[1:3]
        may_be_infinite = x in unnormalized and may_receive_infinity(x)
        ways = _covers if may_be_infinite and not _hides_nan(conv.output) else _divisions
        forms = {
            f"parts-of-{most}": parts
            for most in _KERNEL_TAPS[-2:]
            if (parts := _cheapest(conv, ways(window, most)))
        }
        costs = {"whole": math.inf} | {name: _time_in_taps(each) for name, each in forms.items()}
        if parts := forms.get(choose("depthwise", [conv], costs), []):
            chosen[conv] = parts

    @rewrite(ops.conv)
    def depthwise_in_parts(b: Builder, conv: Node) -> Replacement:
        return _in_parts(b, conv, chosen[conv]) if conv in chosen else None

    apply_rewrites(graph, [depthwise_in_parts])


def _unnormalized(graph: Graph) -> set[Value]:
    """Return the values that an infinity can reach without passing a norm, which makes it NaN."""
    reached = {*graph.inputs, *graph.states}
    for node in graph:
        is_in_norm = Precision.NORMALIZATION in node.precision
        if is_in_norm and node.op is ops.mul and _is_inverse_root(node.inputs[1]):
            continue
        makes_infinity = node.op in (ops.log, ops.exp, ops.pow, ops.div) and not is_in_norm
        if makes_infinity or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _hides_nan(image: Value) -> bool:
    """Return whether one infinity in an image gives the same outputs as any number of NaN.

    A norm makes the infinity NaN, and a global pool then spreads that over every pixel.
    """
    means = (user for user in image.users if user.op in (ops.linear, ops.mean))
    is_normalized = any(Precision.NORMALIZATION in each.precision for each in means)
    return is_normalized and is_globally_pooled(image)


def _is_inverse_root(value: Value) -> bool:
    quotient = value.made_by(ops.div)
    return bool(quotient.inputs[1].made_by(ops.sqrt) if quotient else value.made_by(ops.rsqrt))


def _lacks_kernel(conv: Node) -> bool:
    if conv.op is not ops.conv:
        return False
    (x, weight, bias), groups = conv.inputs, conv.attrs.groups
    if x.rank != 4 or groups == 1 or weight.shape[3] != 1 or not x.type.max_elements:
        return False
    if not (weight.is_constant and bias.is_constant) or x.type.real.dtype != torch.float32:
        return False
    outputs, height, width, _ = weight.type.max_shape
    if outputs == groups:
        return height * width > _KERNEL_TAPS[-1]
    # Interleaving the channels takes reshapes, which may have only one dynamic size.
    can_reshape = sum(not isinstance(size, int) for size in x.shape) <= 1
    return can_reshape and bool(groups >= max(_LEAST_GROUPS, outputs / _MOST_MULTIPLIER))


def _cheapest(conv: Node, ways: Iterable[_Rectangles]) -> list[_Part]:
    """Return the parts of the fastest way to divide a filter, or none if no way is possible."""
    sizes, window = conv.inputs[0].shape[1:3], conv.inputs[1].type.max_shape[1:3]

    def span(axis: int, taps: range) -> _Span:
        (before, after), dilation = conv.attrs.padding[axis], conv.attrs.dilation[axis]
        unused = window[axis] - 1 - taps[-1]
        return _Span(taps, (before - taps[0] * dilation, after - unused * dilation))

    def can_crop(part: _Part) -> bool:
        """Return whether a part crops no dynamic axis, which the runtimes' fast kernels cannot."""
        return all(isinstance(n, int) or not x.cropped for n, x in zip(sizes, part, strict=True))

    def reads_input(part: _Part) -> bool:
        spans = zip(conv.inputs[0].type.max_shape[1:3], part, strict=True)
        return all(not x.cropped or x.cropped < size for size, x in spans)

    plans = ([(span(0, rows), span(1, cols)) for rows, cols in each] for each in ways)
    possible = (list(filter(reads_input, each)) for each in plans if all(map(can_crop, each)))
    return min(possible, key=_time_in_taps, default=[])


def _divisions(window: Sequence[int], most: int) -> Iterator[_Rectangles]:
    """Yield ways to divide a window into rectangles of at most so many taps.

    Every way takes each n-th row and column, and then cuts the rectangles that are still too large.
    Interleaved parts span nearly the whole window, so most of them need no cropped input.
    """
    steps = (range(1, math.ceil(size / math.isqrt(most)) + 1) for size in window)
    # Columns are interleaved last: with a gap between them, each pixel needs pointers of its own.
    for column_step, row_step in itertools.product(*reversed(list(steps))):
        rows = [range(first, window[0], row_step) for first in range(row_step)]
        columns = [range(first, window[1], column_step) for first in range(column_step)]
        grid = list(itertools.product(rows, columns))
        if len(rows[0]) <= most:
            yield [(r, cut) for r, c in grid for cut in _cut(c, most // len(r))]
        if len(columns[0]) <= most:
            yield [(cut, c) for r, c in grid for cut in _cut(r, most // len(c))]


def _cut(taps: range, length: int) -> list[range]:
    return [taps[start : start + length] for start in range(0, len(taps), length)]


def _covers(window: Sequence[int], most: int) -> Iterator[_Rectangles]:
    """Yield ways to cover a window with rectangles that each fill a kernel exactly."""

    def runs(size: int, length: int) -> list[range]:
        starts = (min(start, size - length) for start in range(0, size, length))
        return [range(start, start + length) for start in starts]

    for height, width in itertools.product(*(range(1, size + 1) for size in window)):
        if height * width in _KERNEL_TAPS and height * width <= most:
            yield list(itertools.product(runs(window[0], height), runs(window[1], width)))


def _time_in_taps(parts: Sequence[_Part]) -> int:
    taps = (len(rows.taps) * len(columns.taps) for rows, columns in parts)
    kernels = sum(next(size for size in _KERNEL_TAPS if size >= each) for each in taps)
    crops = sum(any(span.cropped for span in part) for part in parts)
    return kernels + _ADDING_TAPS * len(parts) + _CROPPING_TAPS * crops


def _in_parts(b: Builder, conv: Node, parts: Sequence[_Part]) -> Value:
    """Compute a convolution in float as a sum of parts, for each output of a channel in turn."""
    filters, bias = (each.real_data for each in conv.inputs[1:])
    assert filters is not None
    assert bias is not None
    x, groups = b.convert(conv.inputs[0], None), conv.attrs.groups
    multiplier = len(filters) // groups
    images = [_cropped(b, x, part) for part in parts]
    # Parts that overlap share the weights of their common taps equally.
    sharers = torch.zeros(*filters.shape[1:])
    for rows, columns in parts:
        sharers[torch.tensor(rows.taps)[:, None], list(columns.taps)] += 1
    filters = filters / sharers.clamp(min=1)

    def sum_of_parts(filters: torch.Tensor, bias: torch.Tensor) -> Value:
        biases = [bias, *[torch.zeros_like(bias)] * (len(parts) - 1)]
        terms = (
            _convolve(b, conv, part, image, filters, each)
            for part, image, each in zip(parts, images, biases, strict=True)
        )
        return functools.reduce(b.add, terms)

    results = [sum_of_parts(filters[i::multiplier], bias[i::multiplier]) for i in range(multiplier)]
    y = results[0] if multiplier == 1 else _interleave_channels(b, results)
    return b.convert(y, conv.output.quant)


def _cropped(b: Builder, x: Value, part: _Part) -> Value:
    for axis, span in enumerate(part, start=1):
        x = b.narrow(x, axis, max(-span.padding[0], 0), x.shape[axis] - span.cropped)
    return x


def _convolve(
    b: Builder, conv: Node, part: _Part, image: Value, filters: torch.Tensor, bias: torch.Tensor
) -> Value:
    rows, columns = (list(span.taps) for span in part)
    gaps = [span.taps.step if len(span.taps) > 1 else 1 for span in part]
    return b.conv(
        image,
        b.constant(filters[:, rows][:, :, columns]),
        b.constant(bias),
        stride=conv.attrs.stride,
        padding=[(max(before, 0), max(after, 0)) for before, after in (x.padding for x in part)],
        dilation=[gap * each for gap, each in zip(gaps, conv.attrs.dilation, strict=True)],
        groups=conv.attrs.groups,
    )


def _interleave_channels(b: Builder, images: Sequence[Value]) -> Value:
    """Join images so that the first channel of each comes first, then the second, and so on."""
    *pixels, channels = images[0].shape
    stacked = b.concat(*(b.unsqueeze(each, 0) for each in images), axis=0)
    return b.reshape(b.transpose(stacked, (1, 2, 3, 4, 0)), (*pixels, channels * len(images)))
