"""Removes the differences that mean nothing: how low a mask is, and the order of tied rows."""

import math

import torch
from torch import Tensor

from lowerdeck.quantize.calibration.masks import MASK_FLOOR
from lowerdeck.quantize.quality.measures import rms

_MASK_GAP = 8
"""A mask is at least this many times as negative as the numbers among which it stands."""
_TIE = 6
"""Two rows tie if their scores differ by at most this many times the error of the sorted scores."""
_FEWEST_FOUND = 0.25
"""The share of a table's rows that must match listed ones, however many of them tie."""


def masked_elements(values: Tensor) -> Tensor | None:
    """Return which elements are masks, such as -1e9 for a forbidden class, or None if none is.

    Numbers that are all very negative, or that spread down that far, are data.
    """
    if not values.is_floating_point() or not values.numel() or values.min() > MASK_FLOOR:
        return None
    is_low = values <= MASK_FLOOR
    if is_low.all() or not is_low.any():
        return None
    stands_apart = values[is_low].max() < _MASK_GAP * values[~is_low].nan_to_num(0).min()
    return is_low if stands_apart else None


def with_mild_masks(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Raise the masks to the least of the other values, whose errors their size would hide."""
    if (is_mask := masked_elements(expected)) is None:
        return actual, expected
    least = expected[~is_mask].min()
    return actual.where(~is_mask, actual.clamp(min=least)), expected.clamp(min=least)


def in_the_order_of(actual: Tensor, expected: Tensor) -> Tensor | None:
    """Reorder the rows of tables that are ranked by a score, as near ties reordered `actual`.

    Return None unless one column of `expected` descends, as in a list of the best detections.
    """
    if expected.dim() < 3 or not (5 <= expected.size(-2) <= 1024 and 2 <= expected.size(-1) <= 128):
        return None
    ours, theirs = (x.flatten(0, -3) for x in (actual, expected))
    steps = theirs.diff(dim=1)
    is_ranked = (steps <= 0).all(1).all(0) & ((steps < 0).sum((0, 1)) >= 4)
    if not is_ranked.any():
        return None
    column = int(is_ranked.nonzero()[0])
    scores = theirs[..., column]
    # Sorting evens out the errors of the scores, so each row's own is larger than these.
    tie = _TIE * rms(ours[..., column] - scores)
    units = theirs.std((0, 1)).clamp(min=1e-12)
    distances = torch.cdist(ours / units, theirs / units)
    distances[(scores[:, :, None] - scores[:, None]).abs() > tie] = math.inf
    distance, nearest = distances.min(2)
    matched = theirs.gather(1, nearest[..., None].expand_as(theirs))
    # A row that ties with the last may give way to one that is not listed. Some must be found.
    is_new = (scores - scores[:, -1:] <= tie) & (distance > distance.quantile(_FEWEST_FOUND))
    matched[is_new] = ours[is_new]
    matched[..., column] = scores
    return matched.reshape(expected.shape)
