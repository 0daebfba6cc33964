"""The integer arithmetic of `fourier.h`, bit for bit, from which the self-test gets its outputs.

Words are held in int64. Complex ones have a last axis of two, for the real and the imaginary part.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck_hifi.audio import plan

GAIN_BITS = 16
"""The fraction bits of a gain or a window, and the bits of the sum of a band's weights."""
POWER_SHIFT = 14
LOG_BITS = 16
"""The fraction bits of a base-2 logarithm."""
_CORDIC_STEPS = 10
CORDIC_GAIN = math.prod(math.sqrt(1 + 4.0**-step) for step in range(_CORDIC_STEPS))


def _rounded_shift(x: Tensor, shift: int) -> Tensor:
    return (x + (1 << shift >> 1)) >> shift


def load(samples: Tensor, gain: Tensor | int) -> Tensor:
    return _rounded_shift(samples.long() * gain, GAIN_BITS)


def store(x: Tensor, scaling: Sequence[int]) -> Tensor:
    held = _rounded_shift(x, scaling[0]).clamp(1 - 2**31, 2**31 - 1)
    return _rounded_shift(held * scaling[1], scaling[2]).clamp(-(2**15), 2**15 - 1).short()


def store_log(x: Tensor, scaling: Sequence[int]) -> Tensor:
    floor, offset, bias, least = scaling[3:]
    level = x.clamp(min=floor) + offset
    x, logarithm = level.clamp(min=1), torch.full_like(x, 62)
    for shift in (32, 16, 8, 4, 2, 1):
        shifts = shift * (x >> (63 - shift) == 0)
        x, logarithm = x << shifts, logarithm - shifts
    mantissa = x >> 32
    for _ in range(LOG_BITS):
        mantissa = mantissa * mantissa >> 30
        logarithm = 2 * logarithm + (mantissa >> 31)
        mantissa = mantissa >> (mantissa >> 31)
    return store(logarithm + bias, scaling).masked_fill(level <= 0, least)


def power(z: Tensor) -> Tensor:
    return _rounded_shift((z * z).sum(-1), POWER_SHIFT)


def magnitude(z: Tensor) -> Tensor:
    """Return the magnitudes, times `CORDIC_GAIN`."""
    along, across = z[..., 0].abs(), z[..., 1]
    for step in range(_CORDIC_STEPS):
        along, across = along + (across.abs() >> step), across.abs() - (along >> step)
    return along


def _conjugate(z: Tensor) -> Tensor:
    return z * torch.tensor([1, -1])


def _times_i(z: Tensor) -> Tensor:
    return _conjugate(z).flip(-1)


def _rotate(z: Tensor, roots: Tensor) -> Tensor:
    return _rounded_shift(z * roots[..., :1] + _times_i(z) * roots[..., 1:], plan.ROOT_BITS)


def _butterflies(x: Tensor, roots: Tensor) -> Tensor:
    """Transform along the first axis, whose size is one radix, given that radix's roots."""
    radix, half = len(x), len(x) // 2 + 1
    matrix = roots[torch.arange(half)[:, None] * torch.arange(radix) % radix]
    # Each sum is exact, so the kernel's order of terms does not matter. Only its rounding does:
    # the cosines' sum and the sines' sum round apart, and serve two results.
    cosines, sines = (
        _rounded_shift(matrix[..., part] @ x.flatten(1), plan.ROOT_BITS).unflatten(1, x.shape[1:])
        for part in (0, 1)
    )
    mirrored = (cosines - _times_i(sines))[1 : radix - half + 1].flip(0)
    return torch.cat([cosines + _times_i(sines), mirrored])


def transform(z: Tensor, length: int | None = None) -> Tensor:
    """Transform complex rows [rows, size, 2], with the table of roots for `length`."""
    rows, size, _ = z.shape
    length, done = length or size, 1
    roots = plan.roots(length, is_float=False).long()
    for radix in plan.radices(size):
        turns = torch.arange(done)[:, None] * torch.arange(radix) * (length // (done * radix))
        x = _rotate(z.reshape(rows, done, radix, -1, 2), roots[turns][:, :, None])
        z = _butterflies(x.movedim(2, 0), roots[:: length // radix]).movedim(0, 1)
        done *= radix
    return z.reshape(rows, size, 2)


def _untangle(z: Tensor, length: int) -> Tensor:
    """Do `ld_fft_untangle` on rows of at least length / 2 complex numbers."""
    half, z = length // 2, z.clone()
    bins = torch.arange(1, half // 2 + 1)
    mirror, roots = _conjugate(z[:, half - bins]), plan.roots(length, is_float=False).long()
    even, odd = z[:, bins] + mirror, _times_i(_rotate(z[:, bins] - mirror, roots[bins]))
    z[:, half - bins] = _conjugate(even + odd)
    z[:, bins] = even - odd
    return z


def _with_mirror_image(z: Tensor, length: int) -> Tensor:
    """Extend the first half of a real signal's spectrum to the whole."""
    return torch.cat([z[:, : length // 2 + 1], _conjugate(z[:, 1 : (length + 1) // 2]).flip(1)], 1)


def real_transform(frames: Tensor) -> Tensor:
    """Return the spectra of real rows, doubled if their length is even."""
    length = frames.shape[1]
    if length % 2:
        return _with_mirror_image(transform(F.pad(frames[..., None], (0, 1))), length)
    z = transform(frames.unflatten(1, (-1, 2)), length)
    real, imag = z[:, 0].unbind(1)
    z = F.pad(_untangle(z, length), (0, 0, 0, 1))
    z[:, 0, 0], z[:, 0, 1], z[:, -1, 0] = 2 * (real + imag), 0, 2 * (real - imag)
    return _with_mirror_image(z, length)


def inverse_real_transform(bins: Tensor, length: int) -> Tensor:
    """Return the real signals of rows of length / 2 + 1 bins."""
    z = _conjugate(bins)
    z[:, 0, 1] = 0
    if length % 2:
        return transform(_with_mirror_image(z, length))[..., 0]
    first, last = z[:, 0, 0], z[:, -1, 0]
    z = _untangle(z, length)[:, :-1]
    z[:, 0] = torch.stack([first + last, last - first], 1)
    return _conjugate(transform(z, length)).flatten(1)
