"""Judges an output whose rows may score classes, by whether each row keeps its top class."""

import math
from collections.abc import Sequence

from torch import Tensor

from lowerdeck.quantize.quality.measures import Verdict, rms, variation

_CLASSIFIER_LIMIT = 0.5
"""The limit on the error of an output that is plainly a classifier's, and keeps its classes."""
_LANGUAGE_MODEL_LIMIT = 0.75
"""The limit on the error of the logits of tokens, if their probabilities are kept."""
_FEWEST_ROWS, _FEWEST_CLASSES = 16, 10
"""With fewer rows or classes, an output that is no classifier's keeps its top class by chance."""
_VOCABULARY = 8192
"""An axis of at least this size, last in an output, may hold the logits of tokens."""


def class_axis(shape: Sequence[int]) -> int | None:
    """Return the axis on which an output of this shape would hold classes, if it can have any."""
    axis = 1 if len(shape) > 3 else len(shape) - 1
    return axis if axis >= 0 and shape[axis] > 1 else None


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """Return a matrix whose rows run along one axis of a tensor."""
    return tensor.movedim(axis, -1).reshape(-1, tensor.size(axis))


def probabilities(values: Tensor, axis: int) -> Tensor | None:
    """Return the probabilities that a softmax or log-softmax over an axis gave, or else None."""
    low, high = values.aminmax()
    if values.size(axis) < 2 or low < 0 < high:
        return None
    found = values if low >= 0 else values.exp()
    return found if ((found.sum(axis) - 1).abs() < 1e-3).all() else None


def judge_probabilities(actual: Tensor, expected: Tensor) -> Verdict:
    """Judge rows of probabilities."""
    error = rms(actual - expected) / rms(expected)
    kept = _of_chosen(actual, expected) / expected.amax(1)
    if reason := _disagreement(kept < 0.8, kept < 0.25):
        return Verdict(error, False, reason)
    if error <= _CLASSIFIER_LIMIT:
        return Verdict(error, True)
    return Verdict(error, False, f"its probabilities are off by {error:.0%}")


def judge_logits(actual: Tensor, expected: Tensor, as_numbers: Verdict) -> Verdict:
    """Judge rows that may be logits, given their verdict as plain numbers."""
    centred = expected - expected.mean(1, keepdim=True)
    # Channels that move together are no classes, and which of them is largest means nothing.
    if not (spread := rms(centred)) or spread < 0.25 * variation(expected):
        return as_numbers
    regret = (expected.amax(1) - _of_chosen(actual, expected)) / spread
    if reason := _disagreement(regret > 0.2, regret > 0.75):
        return Verdict(as_numbers.error, False, as_numbers.reason or reason)
    rows, classes = expected.shape
    if as_numbers.ok or rows < _FEWEST_ROWS or classes < _FEWEST_CLASSES:
        return as_numbers
    keeps_classes = (regret == 0).double().mean() >= 0.95 and len(expected.argmax(1).unique()) > 2
    # A softmax ignores a shift of the whole row.
    error = rms(actual - actual.mean(1, keepdim=True) - centred) / spread
    return Verdict(error, True) if keeps_classes and error <= _CLASSIFIER_LIMIT else as_numbers


def as_working_language_model(actual: Tensor, expected: Tensor) -> Verdict | None:
    """Return a pass if the rows are logits of tokens, and give much the same probabilities.

    Many next tokens are plausible, so a model that works may well rank another one first.
    """
    if expected.size(-1) < _VOCABULARY or expected.dim() < 2:
        return None
    ours, theirs = (as_rows(x, -1).log_softmax(1) for x in (actual, expected))
    spreads = theirs.std(1)
    # Logits are in nats. Rows far flatter or steeper than this hold something else.
    if spreads.min() < 1 or spreads.max() > 16:
        return None
    error = rms((ours - theirs).std(1)) / rms(spreads)
    divergence = float((theirs.exp() * (theirs - ours)).sum(1).mean())
    # Half a nat raises the perplexity by about two thirds. A few rows may be unlucky ones.
    is_close = divergence <= 0.5 + 1 / math.sqrt(len(theirs))
    return Verdict(error, True) if is_close and error <= _LANGUAGE_MODEL_LIMIT else None


def _of_chosen(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the float model's score for the class that the quantized model picks in each row."""
    return expected.gather(1, actual.argmax(1, keepdim=True))[:, 0]


def _disagreement(is_wrong: Tensor, is_far_off: Tensor) -> str:
    """Return a clause if more rows pick a wrong class than chance explains, and otherwise ""."""
    rows, wrong, far_off = len(is_wrong), int(is_wrong.sum()), int(is_far_off.sum())
    chance = math.sqrt(rows)
    if wrong <= 0.2 * rows + 0.8 * chance and far_off <= 0.1 * rows + 0.3 * chance:
        return ""
    return f"its top class differs, beyond a near tie, in {wrong} of {rows} rows"
