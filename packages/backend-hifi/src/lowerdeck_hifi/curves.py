"""nnlib's 16-bit sigmoid, tanh and softmax, bit for bit as in `c/standins/curves.h`.

Each interpolates in a table. A table's entries are moved by half the error that a straight line
makes midway to the next entry, which halves the largest error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lowerdeck_hifi import fixed_point
from lowerdeck_hifi.fixed_point import Scale

INPUT_SCALE = 2.0**-12
"""The finest scale of a sigmoid's or a tanh's input. It may be shifted up by whole bits."""
RESULT_SCALE = 2.0**-15
EXPONENT_SCALE = 10 / 65535
"""The scale to which a softmax converts differences. Its table spans exponents from -10 to 0."""

_Floats = npt.NDArray[np.floating[Any]]


def _sigmoid_table() -> Tensor:
    """Return 65536 * sigmoid(i / 24) for 256 entries, the last of which saturates."""
    points = 65536 * torch.sigmoid(torch.arange(511, dtype=torch.float64) / 48)
    knots, middles = points[::2], points[1::2]
    errors = middles - (knots[:-1] + knots[1:]) / 2
    return torch.cat([(knots[:-1] + errors / 2).round().long(), torch.tensor([65535])])


def _softmax_table(function: Callable[[_Floats], _Floats], low: float, high: float) -> Tensor:
    """Return a function in Q0.15 at 513 points. As in TFLite, each step rounds, in float32."""

    def nearest(x: _Floats) -> _Floats:
        return np.copysign(np.floor(np.abs(x) + np.float32(0.5)), x)

    points = 32768 * function(np.linspace(low, high, 1025, dtype=np.float32))
    knots, middles = nearest(points[::2]), nearest(points[1::2])
    knots[:-1] -= nearest((nearest((knots[:-1] + points[2::2]) / 2) - middles) / 2)
    return torch.from_numpy(knots).long().clamp(max=32767)


SIGMOID_TABLE = _sigmoid_table()
EXP_TABLE = _softmax_table(np.exp, -10, 0)
RECIPROCAL_TABLE = _softmax_table(lambda x: 1 / (1 + x), 0, 1)


def _upper_half(x: Tensor, bits: int, saturated: int) -> Tensor:
    """Interpolate the sigmoid at |x|, which has `bits` below the table's index."""
    index, fraction = x.abs() >> bits, x.abs() & ((1 << bits) - 1)
    below, above = (SIGMOID_TABLE[index.clamp(max=254) + step] for step in (0, 1))
    return torch.where(index < 255, (below << bits) + fraction * (above - below), saturated)


def sigmoid(x: Tensor, shift: int) -> Tensor:
    upper = _upper_half(x * (3 << shift), 9, 32767 << 10)
    return torch.where(x < 0, (1 << 25) - 1 - upper + 512, upper + 512) >> 10


def tanh(x: Tensor, shift: int) -> Tensor:
    upper = _upper_half(x * (3 << shift), 8, 65535 << 8) - (1 << 23)
    return torch.where(x < 0, 127 - upper, upper + 128) >> 8


def _interpolate(table: Tensor, x: Tensor) -> Tensor:
    position = x.clamp(-32768, 32767) + 32768
    below, above = table[position >> 7], table[(position >> 7) + 1]
    return below + (((above - below) * (position & 127) + 64) >> 7)


def softmax(x: Tensor, scale: Scale, rounds_once: bool) -> Tensor:
    """Compute softmax along the last axis. `scale` converts x to multiples of `EXPONENT_SCALE`."""
    exponents = fixed_point.scale(x - x.amax(-1, keepdim=True), *scale, rounds_once)
    powers = _interpolate(EXP_TABLE, exponents + 32767)
    total = powers.sum(-1, keepdim=True)
    bits = torch.frexp(total.double())[1].long()
    mantissa = ((total << (31 - bits)) + (1 << 13)) >> 14
    reciprocal = _interpolate(RECIPROCAL_TABLE, mantissa - (3 << 15))
    return ((powers * reciprocal + (1 << (bits - 2))) >> (bits - 1)).clamp(max=32767)
