"""Decides from paired timings and from outputs whether one file may replace another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowerdeck_xnnpack.tuning.timer import LEAST_ROUNDS, Times

_STANDARD_ERRORS = 2.5
_LEAST_GAIN = 0.01
"""Two loads of one file can differ by this much, since their memory lies elsewhere."""
_MOST_DEVIATION = 2e-5
"""The relative error allowed between two forms' outputs: a fifth of what `verify` allows."""


@dataclass(frozen=True)
class Ratio:
    """One file's time over another's: the median of the rounds, and its confidence interval."""

    low: float
    median: float
    high: float

    @staticmethod
    def of(times: Times, baseline: Times) -> "Ratio":
        """Compare two files round by round, which cancels the drift of a busy machine."""
        ratios = np.sort(times / baseline)
        count, median = len(ratios), float(np.median(ratios))
        if count < LEAST_ROUNDS:
            return Ratio(0, median, math.inf)
        # The interval of the sign test, which assumes nothing about the noise.
        rank = max(int((count - _STANDARD_ERRORS * math.sqrt(count)) / 2), 0)
        return Ratio(float(ratios[rank]), median, float(ratios[-1 - rank]))

    @property
    def is_faster(self) -> bool:
        """Whether the file wins by more than noise."""
        return self.high < 1 and self.median < 1 - _LEAST_GAIN

    @property
    def is_undecided(self) -> bool:
        """Whether the file leads, but more rounds must show that this is not noise."""
        return self.median < 1 - _LEAST_GAIN and not self.is_faster

    @property
    def is_slower(self) -> bool:
        """Whether the file loses by more than noise."""
        return self.low > 1 and self.median > 1 + _LEAST_GAIN


def agree(outputs: Sequence[Sequence[Any]], expected: Sequence[Sequence[Any]]) -> bool:
    """Return whether two files gave the same outputs on each call, up to float32's rounding."""
    calls = zip(outputs, expected, strict=True)
    return all(_is_close(*pair) for call in calls for pair in zip(*call, strict=True))


def _is_close(output: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return bool(output == expected)
    if output.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(output, expected)
    finite = expected.isfinite()
    if not torch.allclose(output[~finite], expected[~finite], equal_nan=True):
        return False
    actual, wanted = output[finite].double(), expected[finite].double()
    allowed = max(_MOST_DEVIATION, torch.finfo(expected.dtype).eps / 4)
    return bool((actual - wanted).norm() <= allowed * wanted.norm())
