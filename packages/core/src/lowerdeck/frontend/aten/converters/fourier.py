"""Fourier transforms, as one `fourier` node for each axis.

Torch decomposes all of `torch.fft`, `stft` and `istft` into the three operators converted here.
"""

import math
from collections.abc import Sequence

from lowerdeck.frontend.aten.converters.complex_numbers import from_parts, parts_of
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, static
from lowerdeck.ir import Value, ops

_LARGEST_PRIME = 4096
"""The work for a prime factor of the length grows with its square, and so may the weights."""


def _has_small_factors(length: int) -> bool:
    for factor in range(2, min(length, _LARGEST_PRIME) + 1):
        while length % factor == 0:
            length //= factor
    return length == 1


def _transform(
    b: CallBuilder, parts: Sequence[Value], axes: Sequence[int], normalization: int, inverse: bool
) -> Sequence[Value]:
    """Transform along each axis in turn, to the call's result.

    `normalization` 1 divides by the square root of the sample count, and 2 by the count.
    """
    to_real = not b.result.dtype.is_complex
    lengths = [static((b.result if to_real else parts[0]).shape[axis]) for axis in axes]
    decline_unless(all(map(_has_small_factors, lengths)))
    for axis in axes:
        is_last = axis == axes[-1]
        decline_unless(isinstance(parts[0].shape[axis], int))
        parts = b.emit(
            ops.fourier,
            parts,
            axis=axis,
            size=static(b.result.shape[axis]),
            inverse=inverse,
            to_real=to_real and is_last,
            scale=math.prod(lengths) ** (-normalization / 2) if is_last else 1.0,
        )
    return parts


@converts("_fft_r2c")
def real_to_complex(
    b: CallBuilder, x: Value, axes: Sequence[int], normalization: int, onesided: bool
) -> Value:
    return from_parts(b, *_transform(b, [x], [axes[-1], *axes[:-1]], normalization, False))


@converts("_fft_c2c")
def complex_to_complex(
    b: CallBuilder, z: Value, axes: Sequence[int], normalization: int, forward: bool
) -> Value:
    return from_parts(b, *_transform(b, parts_of(b, z), axes, normalization, not forward))


@converts("_fft_c2r")
def complex_to_real(
    b: CallBuilder, z: Value, axes: Sequence[int], normalization: int, last_length: int
) -> Value:
    return _transform(b, parts_of(b, z), axes, normalization, True)[0]
