"""Tells what the ranges would be without the last calibration batches.

The compile's check needs batches that the ranges were not made from, but the file should gain from
every batch. So calibration notes each value's extremes before the last batches, and the check lets
each value saturate where its range would have ended then. That takes no second calibration.
"""

from collections import deque
from collections.abc import Iterable, Mapping

import torch

from lowerdeck.ir import Quantization
from lowerdeck.quantize.calibration.batches import MOST_HELD_OUT
from lowerdeck.quantize.calibration.histogram import Histogram

Limits = Mapping[Quantization, tuple[int, int]]
"""For some quantizations, the least and greatest stored integer of a narrower range."""


def held_out_count(batches: int) -> int:
    """Return how many of this many batches are held out: a quarter, up to a limit."""
    return min(batches // 4, MOST_HELD_OUT)


class HeldOut:
    """The extremes of each histogram, as they stood before each of the last batches."""

    def __init__(self) -> None:
        self._batches = 0
        self._extremes: deque[dict[Histogram, tuple[float, float]]]
        self._extremes = deque(maxlen=MOST_HELD_OUT + 1)

    def end_batch(self, histograms: Iterable[Histogram]) -> None:
        """Note the extremes after one more batch."""
        self._batches += 1
        self._extremes.append({seen: (seen.low, seen.high) for seen in histograms})

    def growth(self, seen: Histogram) -> tuple[float, float]:
        """Return how far the held-out batches moved the least number down, and the greatest up."""
        if not self._batches:
            return 0.0, 0.0
        low, high = self._extremes[-1 - held_out_count(self._batches)][seen]
        return max(low - seen.low, 0.0), max(seen.high - high, 0.0)

    def limits(self, chosen: Iterable[tuple[Quantization, Histogram]]) -> Limits:
        """Return where each quantization would saturate without the held-out batches."""
        found: dict[Quantization, tuple[int, int]] = {}
        for quant, seen in chosen:
            (least, most), (down, up) = quant.limits, self.growth(seen)
            if down or up:
                first, last = ((end - quant.zero_point) * quant.scale for end in quant.limits)
                # A range that clips the extremes shrinks only once the extreme falls within it.
                ends = [min(first, seen.low) + down, max(last, seen.high) - up]
                least, most = quant.quantize(torch.tensor(ends)).tolist()
            # Values with equal quantizations cannot be told apart, so the wider limits count.
            others = found.get(quant, (least, most))
            found[quant] = min(least, others[0]), max(most, others[1])
        return {quant: ends for quant, ends in found.items() if ends != quant.limits}
