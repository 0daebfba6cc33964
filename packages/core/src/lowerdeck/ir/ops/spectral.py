"""The Fourier transform along one axis, into which import decomposes all of `torch.fft`."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import operator, require
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.ir.types import TensorType


def _fourier_type(
    real: TensorType, *imag: TensorType, axis: int, size: int, to_real: bool, **attrs: Any
) -> Sequence[TensorType]:
    require(real.dtype.is_floating_point, "the signal is not float")
    require(all(part.dtype == real.dtype for part in imag), "the parts differ in type")
    length = real.shape[axis]
    require(isinstance(length, int), "the length is dynamic")
    require(to_real or size <= real.max_shape[axis], "there are more bins than samples")
    return [real.with_shape(with_size(real.shape, axis, size))] * (1 if to_real else 2)


def _fourier_steps(node: Node) -> int:
    return 2 * int(node.attrs.size).bit_length()


@operator(_fourier_type, steps_per_element=_fourier_steps)
def fourier(
    real: torch.Tensor,
    imag: torch.Tensor | None = None,
    *,
    axis: int,
    size: int,
    inverse: bool,
    to_real: bool,
    scale: float,
) -> Sequence[torch.Tensor]:
    """The discrete Fourier transform along one axis, times `scale`.

    The operands are a signal's real part and, unless that is zero, its imaginary part. The results
    are the two parts of the first `size` bins. With `to_real`, the operands are the first half of a
    Hermitian signal of length `size`, and the one result is its whole transform, which is real.
    """
    z = torch.complex(real, torch.zeros_like(real) if imag is None else imag)
    if to_real:
        signal = torch.fft.irfft(z if inverse else z.conj(), size, axis, norm="forward")
        return [signal * scale]
    if inverse:
        bins = torch.fft.ifft(z, dim=axis, norm="forward")
    else:
        bins = torch.fft.fft(real if imag is None else z, dim=axis)
    return [part.narrow(axis, 0, size) * scale for part in (bins.real, bins.imag)]
