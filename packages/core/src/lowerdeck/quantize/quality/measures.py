"""What all rules of the verdict share: its form, its limit, and the scale of an error."""

import math
from dataclasses import dataclass

from torch import Tensor

LIMIT = 0.3
"""The largest error, relative to the variation, that a working output has. It is about 10 dB."""
FEWEST_SAMPLES = 6
"""How many values it takes to tell how they vary."""

_LEAST_VARIATION = 0.05
"""A score counts as varying by at least this share of its level: 0.52 does as well as 0.521."""
_LEAST_MOVEMENT = 1e-3
"""Values below 1 that vary by less than this share of their level count as varying by that much."""


@dataclass(frozen=True)
class Verdict:
    """Whether one output of a quantized model still works."""

    error: float
    """The worst part's error relative to its variation, or the share of integers that differ."""
    ok: bool
    reason: str = ""
    """A clause that says what is wrong, such as "channels 4 to 6 of axis 1 are constant"."""


def error_over_variation(actual: Tensor, expected: Tensor, is_score: bool = False) -> float:
    """Return the error of some values, relative to how much the expected ones vary.

    Values below 1 may be shifted by a small share of their level, as rounded weights shift them.
    They must still follow the expected movement, unless they are scores, which are read by level.
    """
    errors, size, spread = actual - expected, rms(expected), variation(expected)
    if size > 1 or spread >= _LEAST_VARIATION * size:
        return rms(errors) / (spread or 1.0)
    shift = rms(errors) / (_LEAST_VARIATION * size)
    if is_score or errors.numel() < FEWEST_SAMPLES:
        return shift
    return max(shift, float(errors.std()) / max(spread, _LEAST_MOVEMENT * size))


def variation(values: Tensor) -> float:
    """Return how much some values vary. For a constant, return its size."""
    size = rms(values)
    if values.numel() < 2 or (deviation := float(values.std())) <= 1e-6 * size:
        return size
    # A few values may lie close together by chance.
    return min(deviation * (1 + 12 / (values.numel() - 1) ** 2), size)


def is_constant(values: Tensor) -> bool:
    """Return whether all elements are equal."""
    return bool(values.min() == values.max())


def rms(values: Tensor) -> float:
    """Return the root mean square of the elements."""
    return float(values.norm()) / math.sqrt(values.numel())
