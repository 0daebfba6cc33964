"""Fourier transforms, computed as linear layers with constant weights.

Torch decomposes all of `torch.fft`, `stft` and `istft` into the three operators converted here.
"""

import math
from collections.abc import Sequence

import torch

from lowerdeck.frontend.aten.converters.complex_numbers import Parts, from_parts, parts_of
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, static
from lowerdeck.ir import Builder, Value

_LONGEST_DIRECT = 512
"""Up to this length a transform is one matrix product, of at most 1 MB for a real signal."""
_LONGEST_PRIME = 4096

_FORWARD, _INVERSE = -1, 1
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
    cos, sin = _roots(b, bins, static(real.shape[-1]), length, sign, real)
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
        decline_unless(length <= _LONGEST_PRIME)
        return _directly(b, signal, length, bins, sign)
    width, (count, given) = length // height, signal[0].shape

    def as_columns(x: Value) -> Value:
        folded = b.reshape(b.pad_axis(x, 1, 0, length - static(given)), (count, height, width))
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


def _transform_whole(b: Builder, parts: Parts, axes: Sequence[int], sign: int) -> Parts:
    for axis in axes:
        length = static(parts[0].shape[axis])
        parts = _transform(b, parts, axis, length, length, sign)
    return parts


def _normalized(b: Builder, x: Value, lengths: Sequence[int], normalization: int) -> Value:
    """Divide by the square root of the sample count in mode 1, and by the count in mode 2."""
    return b.mul(x, math.prod(lengths) ** (-normalization / 2)) if normalization else x


@converts("_fft_r2c")
def real_to_complex(
    b: CallBuilder, x: Value, axes: Sequence[int], normalization: int, onesided: bool
) -> Value:
    lengths, bins = [static(x.shape[axis]) for axis in axes], static(b.result.shape[axes[-1]])
    halved = _transform(b, (x, None), axes[-1], lengths[-1], bins, _FORWARD)
    parts = _transform_whole(b, halved, axes[:-1], _FORWARD)
    return from_parts(b, *(_normalized(b, part, lengths, normalization) for part in parts))


@converts("_fft_c2c")
def complex_to_complex(
    b: CallBuilder, z: Value, axes: Sequence[int], normalization: int, forward: bool
) -> Value:
    lengths = [static(z.shape[axis]) for axis in axes]
    parts = _transform_whole(b, parts_of(b, z), axes, _FORWARD if forward else _INVERSE)
    return from_parts(b, *(_normalized(b, part, lengths, normalization) for part in parts))


@converts("_fft_c2r")
def complex_to_real(
    b: CallBuilder, z: Value, axes: Sequence[int], normalization: int, last_length: int
) -> Value:
    axis, lengths = axes[-1], [static(b.result.shape[axis]) for axis in axes]
    # Each bin also represents its mirror image, so it counts twice unless it is its own mirror.
    bins = torch.arange(min(static(z.shape[axis]), lengths[-1] // 2 + 1))
    counts = torch.where(2 * bins % lengths[-1] == 0, 1, 2).reshape(-1, *[1] * (z.rank - 1 - axis))
    real, imag = (
        b.mul(b.narrow(part, axis, 0, len(bins)), b.constant(counts, part.dtype))
        for part in _transform_whole(b, parts_of(b, z), axes[:-1], _INVERSE)
    )
    signal, _ = _transform(b, (real, imag), axis, lengths[-1], lengths[-1], _INVERSE)
    return _normalized(b, signal, lengths, normalization)
