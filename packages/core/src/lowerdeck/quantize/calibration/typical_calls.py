"""Keeps the first calibration batches, on which `verify` sees what one call cannot show."""

from collections.abc import Sequence
from typing import Any

import torch

_MOST_BYTES = 16 << 20
_SEPARATE_CALLS = 8
_STREAMED_CALLS = 4096
_GLITCH = 8
"""A call whose inputs are this many times the usual size is one that a range may rightly clip."""


class TypicalCalls:
    """Copies of the first calls of a calibration, each as one input for each port."""

    def __init__(self) -> None:
        self._calls: list[list[Any]] = []
        self._bytes = 0

    def add(self, inputs: Sequence[Any], has_state: bool) -> None:
        """Copy the next call, unless there are enough. A model with state needs a long stream."""
        self._bytes += sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor))
        most = _STREAMED_CALLS if has_state else _SEPARATE_CALLS
        if self._bytes <= _MOST_BYTES and len(self._calls) < most:
            self._calls.append(copied(inputs))

    def stream(self) -> list[list[Any]]:
        """Return the calls in their order."""
        return list(self._calls)

    def without_glitches(self) -> list[list[Any]]:
        """Return the calls, except those whose float inputs are far larger than the others'."""
        peaks = list(map(_peak, self._calls))
        usual = sorted(peaks)[len(peaks) // 2] if peaks else 0.0
        return [x for x, peak in zip(self._calls, peaks, strict=True) if peak <= _GLITCH * usual]


def copied(inputs: Sequence[Any]) -> list[Any]:
    """Return a call's inputs with each tensor copied, so that the call may write to them."""
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def _peak(inputs: Sequence[Any]) -> float:
    floats = (x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point())
    return max((float(x.nan_to_num(0, 0, 0).abs().max()) for x in floats if x.numel()), default=0.0)
