"""Looks up int16 values in a function with jumps, such as `floor`, `%` or a `where`.

A table joins its entries by straight lines, so between two entries it would turn a jump into a
ramp. Each such interval is therefore cut into pieces at its jumps, and each piece gets a line of
its own. Tables that are read exactly at their entries give the pieces' starts, values and slopes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lowerdeck.ir import Value
from lowerdeck.passes.integer.fixed import Fixed
from lowerdeck.passes.integer.functions import ONE, SPACING, interpolate, interpolated

ALL_INPUTS = torch.arange(-ONE - 1, ONE + 1, dtype=torch.float64)
"""Every int16. A function is given by its results at these inputs, in steps of the result."""

_SMALLEST_JUMP = 2.0
_NEIGHBOURS = 2
"""A rise is compared with this many on each side, since `sign` has two jumps in a row."""
_MOST_PIECES = 8
"""An interval has at most this many pieces, each of which takes up to three tables."""


def find_jumps(results: torch.Tensor) -> torch.Tensor:
    """Return, for each of `ALL_INPUTS`, whether the function jumps just ahead of it."""
    rises = results.diff()
    padded = torch.cat([rises[1 : _NEIGHBOURS + 1], rises, rises[-_NEIGHBOURS - 1 : -1]])
    usual = padded.unfold(0, 2 * _NEIGHBOURS + 1, 1).median(1).values
    return F.pad((rises - usual).abs() > _SMALLEST_JUMP, (1, 0))


def look_up_by_pieces(
    x: Fixed, results: torch.Tensor, jumps: torch.Tensor, tolerance: float
) -> Value:
    """Return a function's results for int16 values, as int32.

    If there are too many jumps, or lines would miss by more than `tolerance`, the function's
    results at all 65,536 inputs are stored instead.
    """
    b, inputs = x.b, x.in_int32().value
    pieces = _cut(results.view(-1, SPACING), jumps.view(-1, SPACING), tolerance)
    if pieces is None:
        positions = b.add(b.flatten(inputs), ONE + 1)
        found = b.take(b.constant(results.round(), torch.int16), positions, axis=0)
        return b.cast(b.reshape(found, inputs.shape), torch.int32)
    # The shift rounds to the nearest, so half an interval is subtracted to round down.
    knots = b.mul(b.shift_right(b.sub(inputs, SPACING // 2), SPACING.bit_length() - 1), SPACING)
    intervals = Fixed(b, knots, 1.0, ONE + 1).at(1.0, torch.int16)
    offsets = b.sub(inputs, knots)
    chosen = pieces[0].line(intervals, offsets)
    for piece in pieces[1:]:
        starts = interpolate(b, intervals.value, _entries(piece.starts))
        distances = b.sub(offsets, Fixed(b, starts, 1.0, SPACING).in_int32().value)
        # Arithmetic makes the choice, since some NPUs can neither compare nor select.
        has_begun = b.clamp(b.add(distances, 1), 0, 1)
        change = b.sub(piece.line(intervals, distances), chosen)
        chosen = b.add(chosen, b.mul(has_begun, change))
    return chosen


@dataclass(frozen=True)
class _Piece:
    """One piece of every interval. An interval with fewer pieces repeats its last one."""

    starts: torch.Tensor
    """The offset of the piece's first input in its interval."""
    values: torch.Tensor
    """The result at that input."""
    slopes: torch.Tensor

    def line(self, intervals: Fixed, distances: Value) -> Value:
        """Compute the piece's results, at inputs that lie `distances` past its start."""
        b = intervals.b
        values = interpolated(intervals, _entries(self.values), -ONE - 1, ONE).at(1.0).value
        if not (steepest := float(self.slopes.abs().max())):
            return values
        slopes = interpolated(intervals, _entries(self.slopes), -steepest, steepest)
        return b.add(values, (slopes * Fixed(b, distances, 1.0, SPACING)).at(1.0).value)


def _cut(results: torch.Tensor, jumps: torch.Tensor, tolerance: float) -> list[_Piece] | None:
    """Cut each interval, a row of `results`, at its jumps. Return None if lines will not do."""
    numbers = F.pad(jumps[:, 1:], (1, 0)).cumsum(1)
    if numbers.max() >= _MOST_PIECES:
        return None
    pieces = []
    for number in range(int(numbers.max()) + 1):
        present = numbers[:, -1:].clamp(max=number)
        starts = torch.searchsorted(numbers, present)
        ends = torch.searchsorted(numbers, present, right=True) - 1
        values = results.gather(1, starts)
        slopes = (results.gather(1, ends) - values) / (ends - starts).clamp(min=1)
        lines = values + slopes * (torch.arange(SPACING) - starts)
        if (lines - results)[numbers == present].abs().max() > tolerance:
            return None
        pieces.append(_Piece(starts.flatten(), values.flatten(), slopes.flatten()))
    return pieces


def _entries(by_interval: torch.Tensor) -> torch.Tensor:
    """Add a table's last entry, which starts no interval."""
    return torch.cat([by_interval, by_interval[-1:]]).double()
