"""Finds the parts of an output that have a scale of their own, and judges each alone.

A part is a group of channels on any axis. It stands out by its offset, as a pressure does beside a
temperature, or by its span, as scores do beside boxes in pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowerdeck.quantize.quality.measures import (
    FEWEST_SAMPLES,
    LIMIT,
    Verdict,
    error_over_variation,
    is_constant,
    rms,
)

_SCALE_GAP = 8
"""Channels whose spans differ by this factor, with none in between, belong to different parts."""
_SHORT_AXIS = 16
"""An axis up to this size may list separate quantities, such as a pressure and a temperature."""
_LONGEST_RECORD = 128
"""An axis up to this size may hold the fields of a detection: box, key points and score."""
_UNITS = 4.0
"""Normalized features and scores stay below this level. Above it, an offset comes from a unit."""


@dataclass(frozen=True)
class Part:
    """Some of an output's values, over all calls."""

    actual: Tensor
    expected: Tensor
    name: str = ""
    is_level: bool = False
    """Whether the part's level is all that matters, and not its variation about that level."""

    def judge(self, is_score: bool = False) -> Verdict:
        """Return the verdict on these values alone."""
        actual, expected = self.actual, self.expected
        if self.is_level:
            error = rms(actual - expected) / (rms(expected) or 1.0)
        else:
            error = error_over_variation(actual, expected, is_score)
        if error <= LIMIT:
            return Verdict(error, True)
        subject = self.name or "it"
        verb, whose = ("are", "their") if subject.startswith("channels") else ("is", "its")
        if is_constant(actual) and not is_constant(expected):
            return Verdict(error, False, f"{subject} {verb} constant")
        measure = "size" if self.is_level or is_constant(expected) else "variation"
        return Verdict(error, False, f"{subject} {verb} off by {error:.0%} of {whose} {measure}")


def find_parts(
    actual: Tensor, expected: Tensor, axis: int, number: int, by_offset: bool = True
) -> list[Part]:
    """Return the parts along one axis, or none if its channels are all alike.

    `number` is what the user calls that axis. Without `by_offset`, only spans set parts apart.
    """
    count = expected.size(axis)
    if count < 2 or expected.numel() < count * FEWEST_SAMPLES:
        return []
    return list(_Channels(actual, expected, axis, number).parts(by_offset))


class _Channels:
    """The channels along one axis of an output, and the range of each in the float model."""

    def __init__(self, actual: Tensor, expected: Tensor, axis: int, number: int) -> None:
        self._actual, self._expected, self._axis, self._number = actual, expected, axis, number
        self._others = [i for i in range(expected.dim()) if i != axis]
        self._lows, self._highs = expected.amin(self._others), expected.amax(self._others)
        self._spans, self._count = self._highs - self._lows, expected.size(axis)
        self._has_units = float(torch.maximum(self._highs, -self._lows).max()) > 2 * _UNITS

    def parts(self, by_offset: bool) -> Iterator[Part]:
        has_offset = self._has_offset() & by_offset
        if self._count <= _SHORT_AXIS:
            yield from map(self._part, has_offset.nonzero())
        elif has_offset.any():
            yield self._without_offsets(self._part(has_offset.nonzero()[:, 0]))
        groups = self._by_span((~has_offset).nonzero()[:, 0])
        if len(groups) > 1 or has_offset.any():
            yield from self._parts_by_span(groups, is_first_widest=not has_offset.any())

    def _has_offset(self) -> Tensor:
        """Return which channels hold a quantity that moves little about a large level."""
        levels = (self._highs + self._lows).abs() / 2
        found = (levels > _UNITS) & (levels > _SCALE_GAP * self._spans)
        # Logits can be large and steady too, but they are many, and of both signs. So can the
        # outliers of an embedding, but they are few of many.
        is_one_sided = bool((self._lows[found] > 0).all())
        is_usual = self._count <= _SHORT_AXIS or 2 * int(found.sum()) > self._count
        return found & (self._count <= _SHORT_AXIS // 4 or (is_one_sided and is_usual))

    def _by_span(self, channels: Tensor) -> list[Tensor]:
        """Group channels by the width of their ranges, the widest first."""
        if not len(channels):
            return []
        spans, order = self._spans[channels].sort(descending=True)
        channels = channels[order]
        is_cut = spans[:-1] > _SCALE_GAP * spans[1:]
        if self._count <= _SHORT_AXIS:
            # A few quantities may differ a lot in all, with no large gap between any two.
            widest, *others = spans.tolist()
            for i, span in enumerate(others):
                if is_cut[i] or widest > 4 * _SCALE_GAP * span:
                    is_cut[i], widest = True, span
        # Scores share the scale from 0 to 1, so a class that never occurs is not a part of its own.
        is_score = ((self._lows >= 0) & (self._highs <= 1))[channels]
        only_scores_follow = is_score.flip(0).cumprod(0).flip(0).bool()
        if self._has_units and self._count <= _SHORT_AXIS:
            # In a short record, scores are a part even if the next field's span is not far off.
            is_cut |= only_scores_follow[1:]
        is_cut &= ~only_scores_follow[:-1]
        return list(channels.tensor_split((is_cut.nonzero()[:, 0] + 1).tolist()))

    def _parts_by_span(self, groups: Sequence[Tensor], is_first_widest: bool) -> Iterator[Part]:
        """Yield the groups that mean something, as against those that are small by accident."""
        parts = list(map(self._part, groups))
        for group, part in zip(groups, parts, strict=True):
            is_steady = float(self._spans[group].max()) < 0.5 * rms(part.expected)
            if is_first_widest and part is parts[0]:
                yield replace(part, is_level=is_steady)
            elif _is_dead(part.expected, parts[0].expected):
                continue
            elif self._has_units and self._are_scores(group):
                # These are scores beside a quantity with a unit, however few or steady they are.
                yield replace(part, is_level=is_steady)
            elif is_steady:
                continue
            elif len(group) * _SCALE_GAP >= self._count or (
                self._has_units and self._is_appended(group)
            ):
                yield part

    def _are_scores(self, group: Tensor) -> bool:
        """Return whether channels lie between 0 and 1, and not as a few of many logits may."""
        is_stray = self._count > _LONGEST_RECORD and len(group) * _SCALE_GAP < self._count
        is_in_range = self._lows[group].min() >= 0 and self._highs[group].max() <= 1
        return bool(is_in_range and self._spans[group].any() and not is_stray)

    def _is_appended(self, group: Tensor) -> bool:
        """Return whether channels are the first or the last few, and of an ordinary size."""
        is_at_an_end = group.max() < len(group) or group.min() >= self._count - len(group)
        is_ordinary = self._spans[group].min() > 1 / _UNITS
        return bool(is_at_an_end and is_ordinary and self._count <= _LONGEST_RECORD)

    def _part(self, channels: Tensor) -> Part:
        name = f"{_listed(sorted(channels.tolist()))} of axis {self._number}"
        ours, theirs = (
            x.index_select(self._axis, channels) for x in (self._actual, self._expected)
        )
        return Part(ours, theirs, name)

    def _without_offsets(self, part: Part) -> Part:
        """Give all channels of a part one level, so that their unlike levels are no variation."""
        offsets = part.expected.mean(self._others, keepdim=True) - part.expected.mean()
        return replace(part, actual=part.actual - offsets, expected=part.expected - offsets)


def _is_dead(values: Tensor, widest: Tensor) -> bool:
    """Return whether channels are small only because a ReLU seldom lets them through."""
    active, usual = (float(x.count_nonzero()) / x.numel() for x in (values, widest))
    return active <= usual / 2


def _listed(channels: Sequence[int]) -> str:
    if len(channels) == 1:
        return f"channel {channels[0]}"
    if channels[-1] - channels[0] == len(channels) - 1:
        return f"channels {channels[0]} to {channels[-1]}"
    more = f" and {len(channels) - 4} more" if len(channels) > 4 else ""
    return f"channels {', '.join(map(str, channels[:4]))}{more}"
