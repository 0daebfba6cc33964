"""The operators that the kernels in `fourier.h` compute.

Each has one result, so a complex one is [2, rows, bins]: the real parts, then the imaginary parts.
The `integer_` operators take and give int16, and have the `scaling` that `fourier.h` describes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.ir import Node, TensorType, operator
from lowerdeck_hifi.audio import fixed_point, plan


class Framing(NamedTuple):
    """How each signal is cut into frames, which are then windowed and zero-padded to `length`."""

    frames: int
    start: int
    """The position of the first frame's first sample, which may lie before the signal."""
    hop: int
    length: int
    reflects: bool
    """Whether a signal is mirrored beyond its ends. If not, it is zero there."""

    def positions(self, samples: int, taps: int) -> Tensor:
        """Return the sample that each tap of each frame reads, or -1 for a zero."""
        at = self.start + self.hop * torch.arange(self.frames)[:, None] + torch.arange(taps)
        if self.reflects:
            return torch.where(at < samples, at.abs(), 2 * samples - 2 - at)
        return torch.where((at >= 0) & (at < samples), at, -1)

    def cut(self, signals: Tensor, taps: int) -> Tensor:
        """Return the frames of [signals, samples], as [signals * frames, taps]."""
        return F.pad(signals, (0, 1))[:, self.positions(signals.shape[1], taps)].flatten(0, 1)


def _dense(weights: Tensor, spans: Tensor, bins: int) -> Tensor:
    """Return the matrix [bins, bands] of bands that are given as in `band_sums`."""
    starts, counts = spans[:, :1], spans[:, 1:]
    is_inside = (torch.arange(bins) >= starts) & (torch.arange(bins) < starts + counts)
    return weights.new_zeros(is_inside.shape).masked_scatter(is_inside, weights).T


def _stft_type(
    signals: TensorType,
    window: TensorType,
    *bands: TensorType,
    framing: Sequence[Any],
    bins: int,
    result: str,
    **attrs: Any,
) -> TensorType:
    rows = signals.max_shape[0] * Framing(*framing).frames
    if result == "complex":
        return signals.with_shape((2, rows, bins))
    return signals.with_shape((rows, bands[1].shape[0] if bands else bins))


def multiplications(node: Node) -> int:
    """Return the real multiplications of a node of this module."""
    attrs, rows = node.attrs, math.prod(node.output.type.max_shape[-2:-1])
    if node.op in (fft, integer_fft):
        loaded = 2 * node.inputs[0].type.max_shape[1]
        return rows * (loaded + plan.multiplications(attrs.length, attrs.to_real))
    _, window, *bands = (x.type.max_elements for x in node.inputs)
    levels = 0 if attrs.result == "complex" else 2 * attrs.bins + (bands or [attrs.bins])[0]
    return rows * (window + plan.multiplications(Framing(*attrs.framing).length, True) + levels)


def _steps(node: Node) -> int:
    return -(-multiplications(node) // node.output.type.max_elements)


@operator(_stft_type, steps_per_element=_steps)
def stft(
    signals: Tensor,
    window: Tensor,
    *bands: Tensor,
    framing: Sequence[Any],
    bins: int,
    result: str,
    log: Sequence[float] | None,
) -> Tensor:
    """The spectrum of each windowed frame of real signals, or its levels in bands.

    `result` is "complex", "power" or "magnitude", of the first `bins` bins. `bands` are the weights
    and spans of a `band_sums`. With `log`, which holds a floor, an offset and a factor, each level
    x becomes factor * ln(max(x, floor) + offset).
    """
    cutter = Framing(*framing)
    z = torch.fft.fft(cutter.cut(signals, len(window)) * window, cutter.length)[:, :bins]
    if result == "complex":
        return torch.stack([z.real, z.imag])
    levels: Tensor = z.abs() if result == "magnitude" else z.real * z.real + z.imag * z.imag
    levels = levels @ _dense(bands[0], bands[1], bins) if bands else levels
    return log[2] * (levels.clamp(min=log[0]) + log[1]).log() if log else levels


@operator(_stft_type, steps_per_element=_steps)
def integer_stft(
    signals: Tensor,
    window: Tensor,
    *bands: Tensor,
    framing: Sequence[Any],
    bins: int,
    result: str,
    log: bool,
    scaling: Sequence[int],
) -> Tensor:
    """Quantized `stft`."""
    cutter, taps = Framing(*framing), len(window)
    frames = fixed_point.load(cutter.cut(signals, taps), window)
    z = fixed_point.real_transform(F.pad(frames, (0, cutter.length - taps)))[:, :bins]
    if result == "complex":
        return fixed_point.store(z.movedim(2, 0), scaling)
    levels = fixed_point.magnitude(z) if result == "magnitude" else fixed_point.power(z)
    if bands:
        levels = levels @ _dense(bands[0].long(), bands[1], bins)
    else:
        levels = levels << fixed_point.GAIN_BITS
    return (fixed_point.store_log if log else fixed_point.store)(levels, scaling)


def _fft_type(
    real: TensorType, imag: TensorType, *, length: int, to_real: bool, **attrs: Any
) -> TensorType:
    return real.with_shape((real.shape[0], length) if to_real else (2, *real.shape))


@operator(_fft_type, steps_per_element=_steps)
def fft(
    real: Tensor, imag: Tensor, *, length: int, inverse: bool, to_real: bool, gain: float
) -> Tensor:
    """The transform of complex rows, times `gain`, or with `to_real`, their `irfft`."""
    z = torch.complex(real, imag) * gain
    if to_real:
        signal: Tensor = torch.fft.irfft(z, length, norm="forward")
        return signal
    z = torch.fft.ifft(z, norm="forward") if inverse else torch.fft.fft(z)
    return torch.stack([z.real, z.imag])


@operator(_fft_type, steps_per_element=_steps)
def integer_fft(
    *parts: Tensor, length: int, inverse: bool, to_real: bool, gain: int, scaling: Sequence[int]
) -> Tensor:
    """Quantized `fft`."""
    z = fixed_point.load(torch.stack(parts, 2), gain)
    if to_real:
        return fixed_point.store(fixed_point.inverse_real_transform(z, length), scaling)
    z = fixed_point.transform(z.flip(2)).flip(2) if inverse else fixed_point.transform(z)
    return fixed_point.store(z.movedim(2, 0), scaling)


def _mean_span(node: Node) -> int:
    return -(-node.inputs[1].type.max_elements // node.inputs[2].type.max_shape[0])


@operator(
    lambda x, weights, spans: x.with_shape((*x.shape[:-1], spans.shape[0])),
    steps_per_element=_mean_span,
)
def band_sums(x: Tensor, weights: Tensor, spans: Tensor) -> Tensor:
    """Weighted sums of runs of bins along the last axis, such as mel bands.

    `spans` is [bands, 2], each band's first bin and its number of bins. `weights` holds the bands'
    weights, one band after another.
    """
    return x @ _dense(weights, spans, x.shape[-1])
