"""The histogram that calibration keeps of one value, and the ranges that follow from it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

_Array = NDArray[np.float64]

_BINS_PER_SIDE = 2048
_CANDIDATES = 96
_TAIL_SAMPLES = 16
_TAIL_STEEPENING = 0.6
"""A factor on a tail's decay length, as a bell curve falls faster beyond its last samples."""
_CALLS_FOR_A_SPREAD = 6
_DECAY_PER_SPREAD = 0.8
"""An exponential tail's decay length, over the standard deviation of each call's extreme."""
HUGE = 1e30
"""Numbers of a greater magnitude, such as `finfo.min` in a mask, are treated as infinite."""
_DECAYS = np.linspace(0, 8, 33)[1:]
"""Where a range may end past the extreme sample, in decay lengths of the unseen tail."""


class Histogram:
    """Counts of numbers around zero. Its width is a power of two, so that bins merge exactly."""

    def __init__(self, floor: float = -HUGE) -> None:
        self._floor = floor
        self.clear()

    def clear(self) -> None:
        """Forget all that was added."""
        self.low = self.high = 0.0
        """The least and the greatest number seen, with zero included."""
        self.has_masked = False
        """Whether a number at or below `floor` was seen. Such a number counts for no range."""
        self.has_minus_infinity = False
        self._extremes: list[tuple[float, float]] = []
        self._half_width = 0.0
        self._counts = np.zeros(2 * _BINS_PER_SIDE)

    def add(self, tensor: torch.Tensor) -> None:
        """Count a tensor's elements, and widen the histogram if they lie outside it."""
        if not tensor.numel():
            return
        # In the order of memory, a transposed tensor needs no copy.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        low, high = map(float, torch.aminmax(tensor))
        if not (low > self._floor and high < HUGE):
            self.has_masked |= bool((tensor <= self._floor).any())
            self.has_minus_infinity |= low == -math.inf
            self.add(tensor[(tensor > self._floor) & (tensor < HUGE)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._extremes.append((low, high))
        if (peak := max(-low, high)) > 1 / HUGE:
            self._grow(2.0 ** math.ceil(math.log2(peak)))
            self._counts += torch.histc(
                tensor, len(self._counts), -self._half_width, self._half_width
            ).numpy()

    def percentile(self, percent: float) -> tuple[float, float]:
        """Return the range that leaves out the rarest `100 - percent` percent on each side."""
        ignored = self._counts.sum() * (1 - percent / 100)
        low, high = (
            np.count_nonzero(np.cumsum(side[::-1]) > ignored) * self._bin for side in self._sides
        )
        return max(-float(low), self.low), min(float(high), self.high)

    def least_error(self, steps: int, is_symmetric: bool, may_clip: bool) -> tuple[float, float]:
        """Return the range with the least expected squared error, from rounding and clipping.

        With few samples, the range extends past the extremes seen, since later inputs may do so.
        """
        (below, below_cost), (above, above_cost) = (
            _clipping_costs(side, self._bin, extreme, may_clip, longest)
            for side, extreme, longest in zip(
                self._sides, (-self.low, self.high), self._longest_decays(), strict=True
            )
        )
        span = 2 * np.maximum.outer(below, above) if is_symmetric else np.add.outer(below, above)
        # The bin at zero is mostly what a ReLU left, which is stored exactly.
        rounded = max(self._counts.sum() - self._counts[_BINS_PER_SIDE], 1)
        cost = np.add.outer(below_cost, above_cost) + rounded * (span / steps) ** 2 / 12
        row, column = np.unravel_index(cost.argmin(), cost.shape)
        return -float(below[row]), float(above[column])

    def typical_power(self, share: float) -> float:
        """Return the mean square of the nonzero numbers, with all but the least `share` clamped."""
        below, above = self._sides
        counts = below + np.concatenate([[0], above[1:]])
        if not counts.any():
            return 0.0
        limit = np.searchsorted(counts.cumsum(), share * counts.sum())
        magnitudes = (np.arange(len(counts)).clip(max=limit) + 0.5) * self._bin
        return float(np.average(magnitudes**2, weights=counts))

    @property
    def nonzero_share(self) -> float:
        """The share of the numbers that need rounding. After a ReLU, the bin at zero needs none."""
        zeros = 0 if self.low < 0 else self._counts[_BINS_PER_SIDE]
        return float(1 - zeros / max(self._counts.sum(), 1))

    @property
    def _bin(self) -> float:
        return self._half_width / _BINS_PER_SIDE

    @property
    def _sides(self) -> tuple[_Array, _Array]:
        """The counts of negative and of positive numbers, each from zero outwards."""
        return self._counts[_BINS_PER_SIDE - 1 :: -1], self._counts[_BINS_PER_SIDE:]

    def _longest_decays(self) -> list[float]:
        """Return a limit on each tail's decay length, from how much the calls' extremes differ.

        A pooled result is a few numbers that lie far apart but hardly change from call to call.
        They look like the samples of a long tail, yet no later input will go far beyond them.
        """
        if len(set(self._extremes)) < _CALLS_FOR_A_SPREAD:
            return [math.inf, math.inf]
        return list(_DECAY_PER_SPREAD * np.std(self._extremes, axis=0, ddof=1))

    def _grow(self, half_width: float) -> None:
        if half_width > self._half_width > 0:
            merged = min(round(half_width / self._half_width), _BINS_PER_SIDE)
            counts = self._counts.reshape(-1, merged).sum(1)
            self._counts = np.pad(counts, _BINS_PER_SIDE - len(counts) // 2)
        self._half_width = max(half_width, self._half_width)


def _clipping_costs(
    counts: _Array, bin: float, extreme: float, may_clip: bool, longest_decay: float
) -> tuple[_Array, _Array]:
    """Return places where one side of a range could end, and the squared error of each."""
    filled = np.flatnonzero(counts)
    if not len(filled) or extreme == 0:
        return np.array([extreme]), np.zeros(1)
    counts, centers = counts[filled], np.minimum((filled + 0.5) * bin, extreme)
    centers[-1] = extreme
    # For each bin, the count, sum and sum of squares of all that lies at or beyond it.
    moments = np.zeros((3, len(filled) + 1))
    moments[:, :-1] = counts, counts * centers, counts * centers**2
    count, total, squares = moments[:, ::-1].cumsum(axis=1)[:, ::-1]

    # The unseen tail is taken to be exponential, with the mass of one sample, and to fall off as
    # the outermost samples do. If those pile up at a limit, there is no tail.
    start = max(np.count_nonzero(count > _TAIL_SAMPLES) - 1, 0)
    threshold = centers[start] if count[0] > _TAIL_SAMPLES else 0
    outermost = start + (count[0] > _TAIL_SAMPLES)
    decay = (total[outermost] - threshold * count[outermost]) / min(count[0], _TAIL_SAMPLES)
    decay = min(decay * _TAIL_STEEPENING, longest_decay)

    inner = np.linspace(0, extreme, _CANDIDATES + 1)[1 if may_clip else -1 :]
    beyond = np.searchsorted(centers, inner, side="right")
    seen = squares[beyond] - 2 * inner * total[beyond] + inner**2 * count[beyond]
    inner_cost = seen + (extreme - inner + decay) ** 2 + decay**2
    outer, outer_cost = extreme + _DECAYS * decay, 2 * decay**2 * np.exp(-_DECAYS)
    return np.concatenate([inner, outer]), np.concatenate([inner_cost, outer_cost])
