"""Pairs the rows that a quantized model selects with those that the float model selects.

A score near a threshold may round to its other side. The quantized model then returns a row more
or a row less, which shifts all later rows. So the rows are aligned first, as two texts are for a
diff. Those that only one side has are counted, and the others are compared as usual.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowerdeck.ir import Dim, TensorType, dims

_FREE_ROWS, _UNMATCHED_SHARE = 2, 0.2
"""Only one side may have this many rows, and beyond those, this share of the expected rows."""
_GAP_COST = 0.25
"""The cost of leaving a row unpaired. Pairing two unrelated rows costs about 2."""
_LEAST_SCALE = 0.1
"""A few rows may barely vary, so an output's scale is at least this share of its magnitude."""
_ROWS_AT_ONCE = 1024
"""Alignment takes quadratic time, so longer selections are aligned in pieces."""


@dataclass(frozen=True)
class RowCount:
    """How many rows the float model selected, and how many only one of the two models did."""

    expected: int = 0
    unmatched: int = 0

    def __add__(self, other: "RowCount") -> "RowCount":
        return RowCount(self.expected + other.expected, self.unmatched + other.unmatched)

    @property
    def unmatched_share(self) -> float:
        """The rows that only one model selected, relative to those of the float model."""
        return self.unmatched / max(self.expected, 1)

    @property
    def problem(self) -> str:
        """Why the selections differ too much, or an empty text if they do not."""
        if self.unmatched <= _FREE_ROWS + _UNMATCHED_SHARE * self.expected:
            return ""
        return (
            f"it selects other rows: {self.unmatched} are missing or extra, where the float model "
            f"selects {self.expected}"
        )


class SharedRows(NamedTuple):
    """Both sides of one output of one call, without the rows that only one of them has."""

    actual: Any
    expected: Any
    rows: RowCount = RowCount()


def match_rows(
    types: Sequence[TensorType | None], actual: Sequence[Any], expected: Sequence[Any]
) -> list[SharedRows]:
    """Return both sides of each output of one call, cut down to the rows that they share.

    `types` says which axes have sizes that depend on data. Outputs with the same such size, such as
    boxes and their scores, are aligned together.
    """
    ours, theirs, counts = list(actual), list(expected), [RowCount()] * len(types)
    places: dict[Dim, list[tuple[int, int]]] = {}
    for position, type in enumerate(types):
        sides = ours[position], theirs[position]
        if type and all(isinstance(y, Tensor) and y.dim() == type.rank for y in sides):
            for axis, size in enumerate(type.shape):
                if dims.depends_on_data(size):
                    places.setdefault(size, []).append((position, axis))
    for alike in places.values():
        pairs = [(ours[i].movedim(axis, 0), theirs[i].movedim(axis, 0)) for i, axis in alike]
        if len({(len(x), len(y)) for x, y in pairs}) > 1:
            continue
        kept_ours, kept_theirs = _alignment(*_features(pairs))
        lengths = len(pairs[0][0]), len(pairs[0][1])
        for position, axis in alike:
            ours[position] = ours[position].index_select(axis, kept_ours)
            theirs[position] = theirs[position].index_select(axis, kept_theirs)
            counts[position] += RowCount(lengths[1], sum(lengths) - 2 * len(kept_ours))
    return list(map(SharedRows, ours, theirs, counts))


def _features(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return a matrix for each side, in which every output has the same weight in a distance."""
    ours, theirs = ([torch.zeros(len(side), 1)] for side in pairs[0])
    usable = [(x, y) for x, y in pairs if x.shape[1:] == y.shape[1:] and x.numel() and y.numel()]
    for pair in usable:
        x, y = (side.detach().float().nan_to_num(0, 0, 0).reshape(len(side), -1) for side in pair)
        spread, magnitude = y.var(0, correction=0).mean().sqrt(), y.square().mean().sqrt()
        scale = float(max(spread, _LEAST_SCALE * magnitude)) or 1.0
        scale *= math.sqrt(len(usable) * y.shape[1])
        ours.append(x / scale)
        theirs.append(y / scale)
    return torch.cat(ours, 1), torch.cat(theirs, 1)


def _alignment(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of the paired rows on each side. Pairs keep the order of the rows."""
    pieces = max(len(ours), len(theirs)) // _ROWS_AT_ONCE + 1
    rows, columns = (torch.arange(len(side)).tensor_split(pieces) for side in (ours, theirs))
    paired = [
        (int(left[i]), int(right[j]))
        for left, right in zip(rows, columns, strict=True)
        for i, j in _cheapest_pairs(torch.cdist(ours[left], theirs[right]).square().numpy())
    ]
    kept = torch.tensor(paired, dtype=torch.int64).reshape(-1, 2)
    return kept[:, 0], kept[:, 1]


def _cheapest_pairs(costs: np.ndarray[Any, Any]) -> list[tuple[int, int]]:
    """Return the ascending pairs of a row and a column that gain most over leaving all unpaired."""
    gains = 2 * _GAP_COST - costs.astype(np.float64)
    # best[i, j] is the greatest gain from the first i rows and the first j columns.
    best = np.zeros((gains.shape[0] + 1, gains.shape[1] + 1))
    for i, row in enumerate(gains):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + row))
    pairs = []
    i, j = gains.shape
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((i, j))
    return pairs[::-1]
