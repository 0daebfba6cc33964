"""The decomposition of a Fourier transform into linear layers with constant weights."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.complex_numbers import Parts
from lowerdeck.passes.rewriting import Replacement, rewrite

_LONGEST_DIRECT = 512
"""Up to this length a transform is one matrix product, of at most 1 MB for a real signal."""

Signal = tuple[Value, Value | None]
"""The real part of a signal, and its imaginary part or None if that is zero."""


def _roots(b: Builder, rows: int, columns: int, length: int, sign: int, like: Value) -> Parts:
    """Return the matrix exp(sign * 2 pi i * row * column / length), as cosines and sines."""
    turns = torch.outer(torch.arange(rows), torch.arange(columns)) % length
    angles = turns.double() * (sign * 2 * math.pi / length)
    # Exact zeros keep the first and the middle bin real, so that their phase is 0 or pi.
    cos, sin = (torch.where(x.abs() < 1e-14, 0, x) for x in (angles.cos(), angles.sin()))
    return b.constant(cos, like.dtype), b.constant(sin, like.dtype)


def _directly(b: Builder, signal: Signal, length: int, bins: int, sign: int) -> Parts:
    """Transform each row by multiplying it with the DFT matrix."""
    real, imag = signal
    cos, sin = _roots(b, bins, real.type.max_shape[-1], length, sign, real)
    if imag is None:
        return b.linear(real, cos), b.linear(real, sin)
    return (
        b.sub(b.linear(real, cos), b.linear(imag, sin)),
        b.add(b.linear(real, sin), b.linear(imag, cos)),
    )


def _transform_rows(b: Builder, signal: Signal, length: int, bins: int, sign: int) -> Parts:
    """Return the first `bins` of the transform of each row, which is zero-padded to `length`.

    A long row takes one Cooley-Tukey step: it is reshaped into a matrix, whose columns and then
    rows are transformed.
    """
    height = max(size for size in range(1, math.isqrt(length) + 1) if length % size == 0)
    if length <= _LONGEST_DIRECT or height == 1:
        return _directly(b, signal, length, bins, sign)
    width, count, given = length // height, signal[0].shape[0], signal[0].type.max_shape[1]

    def as_columns(x: Value) -> Value:
        folded = b.reshape(b.pad_axis(x, 1, 0, length - given), (count, height, width))
        return b.flatten(b.swap_axes(folded, 1, 2), 0, 2)

    columns = as_columns(signal[0]), signal[1] and as_columns(signal[1])
    real, imag = (
        b.reshape(x, (count, width, height))
        for x in _transform_rows(b, columns, height, height, sign)
    )
    cos, sin = _roots(b, width, height, length, sign, real)
    twiddled = b.sub(b.mul(real, cos), b.mul(imag, sin)), b.add(b.mul(real, sin), b.mul(imag, cos))
    real, imag = (b.flatten(b.swap_axes(x, 1, 2), 0, 2) for x in twiddled)
    needed = -(-bins // height)
    real, imag = (
        b.narrow(b.flatten(b.swap_axes(b.reshape(x, (count, height, needed)), 1, 2), 1), 1, 0, bins)
        for x in _transform_rows(b, (real, imag), width, needed, sign)
    )
    return real, imag


def _transform(b: Builder, signal: Signal, axis: int, length: int, bins: int, sign: int) -> Parts:
    last = signal[0].rank - 1
    others = b.swap_axes(signal[0], axis, last).shape[:-1]

    def as_rows(x: Value) -> Value:
        return b.flatten(b.swap_axes(x, axis, last), 0, last)

    rows = as_rows(signal[0]), signal[1] and as_rows(signal[1])
    real, imag = (
        b.swap_axes(b.reshape(x, (*others, bins)), axis, last)
        for x in _transform_rows(b, rows, length, bins, sign)
    )
    return real, imag


def _with_mirror_images(b: Builder, part: Value, axis: int, length: int) -> Value:
    """Double each bin of a half spectrum for its mirror image, unless it is its own mirror."""
    bins = torch.arange(min(part.type.max_shape[axis], length // 2 + 1))
    counts = torch.where(2 * bins % length == 0, 1, 2).reshape(-1, *[1] * (part.rank - 1 - axis))
    return b.mul(b.narrow(part, axis, 0, len(bins)), b.constant(counts, part.dtype))


@rewrite(ops.fourier)
def fourier_by_linear(b: Builder, node: Node) -> Replacement:
    """Compute a Fourier transform of up to 512 samples as linear layers, and a longer one as rounds
    of shorter transforms.
    """
    parts, attrs = node.inputs, node.attrs
    length = attrs.size if attrs.to_real else parts[0].type.max_shape[attrs.axis]
    if attrs.to_real:
        parts = tuple(_with_mirror_images(b, part, attrs.axis, length) for part in parts)
    signal = parts[0], parts[1] if len(parts) > 1 else None
    both = _transform(b, signal, attrs.axis, length, attrs.size, 1 if attrs.inverse else -1)
    return [x if attrs.scale == 1 else b.mul(x, attrs.scale) for x in both[: len(node.outputs)]]
