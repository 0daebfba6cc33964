"""Lowerings of data movement. An operator whose result is an aligned view makes no call."""

import math
from typing import NamedTuple

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.c_folder import Emitter, Pointer
from lowerdeck.c_folder.kernels import (
    Sizes,
    broadcast_parts,
    strides_of,
)
from lowerdeck.ir import Node, Value, ops
from lowerdeck_hifi.kernels import ALIGNMENT

MOST_PARTS = 10
_MOST_TRANSPOSED_AXES = 5
_KERNEL_AXES = 4
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def _word(value: Value) -> torch.dtype:
    """Return the integer type, called a word, as which nnlib moves a value's elements."""
    return _WORDS[value.dtype.itemsize]


def _in_words(value: Value) -> Sizes:
    """Return a value's shape in words. An int64 tensor gets a last axis of two 32-bit words."""
    return value.type.max_shape + (2,) * (value.dtype.itemsize == 8)


def _word_pointers(out: Emitter, node: Node) -> tuple[Pointer, Pointer, int]:
    """Place a node's result. Return it and the operand as pointers to words, and a word's bits."""
    word = _word(node.output)
    return out.result(node).cast(word), out.at(node.inputs[0]).cast(word), 8 * word.itemsize


@support_rule
def few_axes(node: Node) -> str | None:
    """The tensor has at most 5 axes, or 4 if it is int64."""
    fits = len(_in_words(node.output)) <= _MOST_TRANSPOSED_AXES
    return None if fits else f"it has {node.output.rank}"


def _words_read_past_end(shape: Sizes, order: Sizes) -> int:
    """Return how many words nnlib's `transpose_32_32` reads past its input on HiFi 5.

    The kernel gathers a row of the result four words at a time, and then loads three words for a
    remainder of any size.
    """
    axis = next((axis for axis in reversed(order) if shape[axis] > 1), order[0])
    is_gathered = axis != len(shape) - 1 and shape[axis] % 4
    return (3 - shape[axis] % 4) * math.prod(shape[axis + 1 :]) if is_gathered else 0


def call_transpose(out: Emitter, result: Pointer, x: Pointer, shape: Sizes, order: Sizes) -> None:
    word, rank = _WORDS[x.dtype.itemsize], len(shape)
    moved, bits = tuple(shape[axis] for axis in order), 8 * word.itemsize
    function = f"xa_nn_transpose_{bits}_{bits}"
    if word == torch.int32:
        x = out.with_margin(x, _words_read_past_end(shape, order) * word.itemsize)
    out.call(function, result.cast(word), moved, x.cast(word), shape, order, rank, rank)


@lowering(ops.transpose, rules=[few_axes], note="nnlib.")
def transpose(out: Emitter, node: Node) -> None:
    (x,), shape = node.inputs, _in_words(node.inputs[0])
    order = (*node.attrs.order, *range(x.rank, len(shape)))
    call_transpose(out, out.result(node), out.at(x), shape, order)


@lowering(ops.broadcast, note="nnlib.")
def broadcast(out: Emitter, node: Node) -> None:
    (x,), size = node.inputs, node.output.dtype.itemsize
    word = torch.int32 if size >= 4 else torch.int8
    shapes = [(*value.type.max_shape, size // word.itemsize) for value in (node.output, x)]
    loops, (whole, small) = broadcast_parts(shapes, _KERNEL_AXES)
    out.call(
        "xa_nn_broadcast_32_32" if word == torch.int32 else "xa_nn_broadcast_8_8",
        *(out.result(node).cast(word).moving(*whole.strides), whole.shape),
        *(out.at(x).cast(word).moving(*small.strides), small.shape, _KERNEL_AXES),
        loops=loops,
    )


class _Span(NamedTuple):
    """The part of one axis that a slice keeps."""

    whole: int
    start: int
    size: int
    step: int


def _spans(node: Node) -> list[_Span]:
    """Return a slice's spans, at least four of them. An axis that is kept whole is merged into the
    one before it, if that has a step of 1.
    """
    shape, attrs, spans = _in_words(node.inputs[0]), node.attrs, [_Span(1, 0, 1, 1)]
    axes = zip(shape, (*attrs.starts, 0), _in_words(node.output), (*attrs.steps, 1), strict=False)
    for whole, start, size, step in axes:
        last = spans[-1]
        if last.size == 1 or (size == whole and last.step == 1):
            kept = (last.size - 1) * whole + size
            step = step if size > 1 else 1
            spans[-1] = _Span(last.whole * whole, last.start * whole + start, kept, step)
        else:
            spans.append(_Span(whole, start, size, step if size > 1 else 1))
    return [_Span(1, 0, 1, 1)] * (_KERNEL_AXES - len(spans)) + spans


@lowering(ops.slice, note="No call if the result is contiguous and aligned, else nnlib.")
def slice_(out: Emitter, node: Node) -> None:
    spans, word = _spans(node), _word(node.output)
    if all(span.whole == 1 for span in spans[:-1]) and spans[-1].step == 1:
        start = out.at(node.inputs[0]).cast(word).plus(spans[-1].start)
        is_aligned = start.offset % ALIGNMENT == 0
        if is_aligned:
            out.bind(node.output, start)
        else:
            out.copy(out.result(node), start, node.output.type.max_bytes)
        return
    (result, x, bits), outer = _word_pointers(out, node), spans[:-_KERNEL_AXES]
    inner, sizes = spans[len(outer) :], [span.size for span in spans]
    strides = list(zip(outer, strides_of([span.whole for span in spans]), strict=False))
    x = x.plus(sum(span.start * stride for span, stride in strides))
    out.call(
        f"xa_nn_strided_slice_int{bits}",
        result.moving(*strides_of(sizes)[: len(outer)]),
        x.moving(*(span.step * stride for span, stride in strides)),
        # The first of the kernel's five axes must be a single element.
        *(0, 1, *(n for s in inner for n in (s.start, s.start + (s.size - 1) * s.step + 1))),
        *(1, *(span.step for span in inner)),
        *(span.whole for span in inner),
        loops=sizes[: len(outer)],
    )


@support_rule
def few_parts(node: Node) -> str | None:
    """At most 10 tensors are joined."""
    return None if len(node.inputs) <= MOST_PARTS else f"there are {len(node.inputs)}"


@lowering(ops.concat, rules=[few_parts], note="nnlib.")
def concat(out: Emitter, node: Node) -> None:
    rows = math.prod(node.output.type.max_shape[: node.attrs.axis])
    whole, *shapes = ((rows, x.type.max_bytes // rows) for x in (node.output, *node.inputs))
    parts = tuple(out.at(x).cast(torch.int8) for x in node.inputs)
    result = out.result(node).cast(torch.int8)
    out.call("xa_nn_concat_8_8", result, whole, parts, tuple(shapes), 2, len(parts), 2, 1)


def _padded_axes(node: Node) -> list[tuple[int, int, int]]:
    """Return each axis's size and padding, with every unpadded axis merged into the one before."""
    axes: list[tuple[int, int, int]] = []
    padding = (*node.attrs.padding, (0, 0))
    for size, (before, after) in zip(_in_words(node.inputs[0]), padding, strict=False):
        if axes and not before and not after:
            axes[-1] = (axes[-1][0] * size, axes[-1][1] * size, axes[-1][2] * size)
        else:
            axes.append((size, before, after))
    return axes


@support_rule
def few_padded_axes(node: Node) -> str | None:
    """At most 3 axes are padded, not counting the first."""
    count = sum(map(any, node.attrs.padding[1:]))
    return None if count < _KERNEL_AXES else f"{count} are"


@support_rule
def simple_pad_value(node: Node) -> str | None:
    """The padding value is zero, or the data has 8 bits."""
    is_simple = node.attrs.value == 0 or node.output.dtype.itemsize == 1
    return None if is_simple else f"the value is {node.attrs.value}"


@lowering(ops.pad, rules=[few_padded_axes, simple_pad_value], note="nnlib.")
def pad(out: Emitter, node: Node) -> None:
    (result, x, bits), axes = _word_pointers(out, node), _padded_axes(node)
    pad_value = torch.tensor(node.attrs.value).to(node.output.dtype).to(torch.int8)
    out.call(
        f"xa_nn_pad_{bits}_{bits}",
        *(result, tuple(map(sum, axes)), x, tuple(size for size, _, _ in axes)),
        *(tuple(side for _, *sides in axes for side in sides), (len(axes), 2)),
        *(len(axes), len(axes), 2, int(pad_value)),
    )
