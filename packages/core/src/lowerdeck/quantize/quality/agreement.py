"""Measures how closely an output follows the float model's: top-1 agreement, cosine and KL."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.quantize.quality.classes import as_rows, class_axis, probabilities
from lowerdeck.quantize.quality.verdict import has_parts

_LEAST_PROBABILITY = 1e-6
"""A probability that is rounded to zero counts as this, which keeps the KL divergence finite."""
_FAR_BELOW = -1e4
"""This stands for minus infinity, the logit of a masked class."""


class Agreement:
    """The means, over the rows of one output, of the measures that apply to it."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._rows: dict[str, int] = defaultdict(int)

    @torch.no_grad()
    def add(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """Add some calls, given as one tensor for each, with equal shapes on both sides."""
        if not expected[0].is_floating_point():
            for ours, theirs in zip(actual, expected, strict=True):
                self._count("top1_agreement", ours == theirs)
            return
        if (axis := class_axis(expected[0].shape)) is None:
            return
        calls = [
            [as_rows(x.float(), axis) for x in call]
            for call in zip(actual, expected, strict=True)
            if call[1].numel()
        ]
        for rows in calls:
            ours, theirs = (x.nan_to_num(0, 0, 0) for x in rows)
            cosines = torch.cosine_similarity(ours, theirs, eps=1e-20)
            self._count("cosine", cosines.where((ours != theirs).any(1), 1))
        is_softmax = all(probabilities(theirs, 1) is not None for _, theirs in calls)
        if len({theirs.size(1) for _, theirs in calls}) != 1:
            return
        if is_softmax or not has_parts(expected):
            for ours, theirs in calls:
                self._add_classes(ours, theirs, is_softmax and bool(theirs.min() >= 0))

    def _add_classes(self, actual: Tensor, expected: Tensor, are_probabilities: bool) -> None:
        self._count("top1_agreement", actual.argmax(1) == expected.argmax(1))
        if are_probabilities:
            actual, expected = (x.clamp(min=_LEAST_PROBABILITY).log() for x in (actual, expected))
        ours, theirs = (x.nan_to_num(0, 0, _FAR_BELOW).log_softmax(1) for x in (actual, expected))
        self._count("kl_divergence", (theirs.exp() * (theirs - ours)).sum(1).clamp(min=0))

    def _count(self, name: str, values: Tensor) -> None:
        self._sums[name] += float(values.double().sum())
        self._rows[name] += values.numel()

    def mean(self, name: str) -> float | None:
        """Return `top1_agreement`, `cosine` or `kl_divergence`, or None if it does not apply."""
        return self._sums[name] / self._rows[name] if self._rows[name] else None
