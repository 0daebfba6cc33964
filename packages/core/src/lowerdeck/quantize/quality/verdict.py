"""Decides whether quantization has broken an output, from its values and the float model's.

Nothing says what an output means, so that is read from the float values: which channels have a
scale of their own, which axis holds classes, and whether the rows are ranked by a score.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LIMIT = 0.3
"""The largest error, relative to the variation, that a working output has. It is about 10 dB."""

_CLASSIFIER_LIMIT = 0.5
"""The limit for an output that is plainly a classifier's, and that picks the right classes."""
_SCALE_GAP = 8
"""Channels whose spans differ by this factor, with none in between, belong to different parts."""
_SHORT_AXIS = 16
"""An axis up to this size may list separate quantities, such as a pressure and a temperature."""
_UNITS = 4.0
"""Normalized features and scores stay below this level. Above it, an offset comes from a unit."""
_FEWEST_SAMPLES = 6
"""How many values of a channel it takes to tell its scale."""
_VOCABULARY = 8192
"""An axis of at least this size, last in an output, may hold the logits of tokens."""
_MOST_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Verdict:
    """Whether one output of a quantized model still works."""

    error: float
    """The worst part's error relative to its variation, or the share of integers that differ."""
    ok: bool
    reason: str = ""
    """A clause that says what is wrong, such as "channels 4 to 6 of axis 1 are constant"."""


@dataclass(frozen=True)
class _Part:
    """Some of an output's values, over all calls."""

    actual: Tensor
    expected: Tensor
    name: str = ""
    is_level: bool = False
    """Whether the part's level is what matters, and not its variation about that level."""


@torch.no_grad()
def judge(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Verdict:
    """Judge one output of a quantized model against the float model's, given one tensor per call.

    More calls give a sharper verdict: a single number has no variation, and is judged against its
    size. The calls may differ in shape.
    """
    calls: list[tuple[Tensor, Tensor]] = []
    for ours, theirs in zip(actual, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return Verdict(math.inf, False, "its shape or type differs")
        if theirs.is_complex():
            ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
        if not (ours.sum() + theirs.sum()).isfinite():
            finite = theirs.isfinite()
            is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            if not torch.where(finite, ours.isfinite(), is_same).all():
                return Verdict(math.inf, False, "its NaNs or infinities differ")
            ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
        # A repeated call says nothing new about the variation.
        if theirs.numel() and not (calls and all(map(torch.equal, calls[-1], (ours, theirs)))):
            calls.append((ours, theirs))
    if all(torch.equal(*call) for call in calls):
        return Verdict(0.0, True)
    if not calls[0][1].is_floating_point():
        flat = (torch.cat([x.flatten() for x in side]) for side in zip(*calls, strict=True))
        return _judge_integers(*flat)
    (ours, axes), (theirs, _) = (_joined(side) for side in zip(*calls, strict=True))
    verdict = _judge_floats(ours, theirs, axes)
    if verdict.ok:
        return verdict
    if (reordered := _in_the_order_of(ours, theirs)) is not None:
        return _judge_floats(ours, reordered, axes)
    return _as_working_language_model(ours, theirs) or verdict


def judge_stream(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Verdict:
    """Judge an output of a model with state, over calls in order, as `judge` does.

    An error that builds up in the state is also judged where it has become largest, at the end.
    """
    verdict = judge(actual, expected)
    if not verdict.ok or len(expected) < 2 * _SHORT_AXIS or not expected[0].is_floating_point():
        return verdict
    pairs = zip(actual, expected, strict=True)
    errors = torch.stack([(ours - theirs).nan_to_num(0, 0, 0).norm() for ours, theirs in pairs])
    growth = _rms(errors[-len(errors) // 4 :]) / (_rms(errors) or 1.0)
    if growth < 1.25 or (error := verdict.error * growth) <= LIMIT:
        return verdict
    return Verdict(error, False, f"it drifts, and ends off by {error:.0%} of its variation")


def _joined(calls: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Join calls along a new first axis, which also absorbs the axes whose sizes vary.

    Also return the output's own number for each further axis. A huge output is thinned.
    """
    first = calls[0]
    axes = [i for i, size in enumerate(first.shape) if all(x.shape[i] == size for x in calls)]
    order = [i for i in range(first.dim()) if i not in axes] + axes
    rows = [x.permute(order).reshape(-1, *(first.shape[i] for i in axes)) for x in calls]
    joined = rows[0] if len(rows) == 1 else torch.cat(rows)
    if (step := joined.numel() // _MOST_ELEMENTS) > 1:
        # The last axis may hold classes, which must all stay.
        longest = max(range(max(joined.dim() - 1, 1)), key=joined.size)
        step = max(min(step, joined.size(longest) // (2 * _SHORT_AXIS)), 1)
        joined = joined[(slice(None),) * longest + (slice(None, None, step),)]
    return joined.double(), axes


def _judge_integers(actual: Tensor, expected: Tensor) -> Verdict:
    """Judge indices, masks or counts. A near tie can change an index by any amount."""
    share = float((actual != expected).double().mean())
    if _is_constant(actual) and (expected != actual[0]).sum() >= _SHORT_AXIS:
        return Verdict(1.0, False, "it is constant")
    if len(expected) >= _SHORT_AXIS and (spread := float(expected.double().std())):
        # Rounded quantities, such as pixels, differ often but by little.
        share = min(share, _rms(actual.double() - expected.double()) / spread)
    if share <= LIMIT:
        return Verdict(share, True)
    return Verdict(share, False, f"{share:.0%} of its elements differ")


def _judge_floats(actual: Tensor, expected: Tensor, axes: Sequence[int]) -> Verdict:
    for axis in range(1, expected.dim()):
        if (theirs := probabilities(expected, axis)) is not None:
            ours = actual if expected.min() >= 0 else actual.exp()
            return _judge_probabilities(as_rows(ours, axis), as_rows(theirs, axis))
    by_axis = [list(_parts(actual, expected, *each)) for each in enumerate(axes, 1)]
    parts = [_Part(actual, expected), *(part for found in by_axis for part in found)]
    whole = max(map(_judge_part, parts), key=lambda verdict: verdict.error)
    # One part is only what remains beside dead channels, and may still be a classifier's.
    if (
        any(len(found) > 1 for found in by_axis)
        or (classes := class_axis(expected.shape[1:])) is None
    ):
        return whole
    return _judge_logits(as_rows(actual, classes + 1), as_rows(expected, classes + 1), whole)


def _judge_part(part: _Part) -> Verdict:
    scale = _rms(part.expected) if part.is_level else _variation(part.expected)
    error = _rms(part.actual - part.expected) / (scale or 1.0)
    if error <= LIMIT:
        return Verdict(error, True)
    subject = part.name or "it"
    verb, whose = ("are", "their") if subject.startswith("channels") else ("is", "its")
    if _is_constant(part.actual) and not _is_constant(part.expected):
        return Verdict(error, False, f"{subject} {verb} constant")
    measure = "size" if part.is_level or _is_constant(part.expected) else "variation"
    return Verdict(error, False, f"{subject} {verb} off by {error:.0%} of {whose} {measure}")


def _variation(values: Tensor) -> float:
    """Return the scale that an error in these values is measured against."""
    size = _rms(values)
    if values.numel() < 2 or (deviation := float(values.std())) <= 1e-6 * size:
        return size
    # A few values may lie close together by chance.
    deviation *= 1 + 12 / (values.numel() - 1) ** 2
    if size <= 1:
        # A score that hardly moves is read by its level: 0.52 does as well as 0.521.
        deviation = max(deviation, 0.05 * size)
    return min(deviation, size)


def _parts(actual: Tensor, expected: Tensor, axis: int, number: int) -> Iterator[_Part]:
    """Yield the groups of channels along an axis that have scales of their own, if there are any.

    `number` is what the user calls that axis.
    """
    count = expected.size(axis)
    if count < 2 or expected.numel() < count * _FEWEST_SAMPLES:
        return
    others = [i for i in range(expected.dim()) if i != axis]
    lows, highs = expected.amin(others), expected.amax(others)

    def part(channels: Tensor, is_level: bool = False) -> _Part:
        name = f"{_listed(sorted(channels.tolist()))} of axis {number}"
        ours, theirs = (x.index_select(axis, channels) for x in (actual, expected))
        return _Part(ours, theirs, name, is_level)

    spans, levels = highs - lows, (highs + lows).abs() / 2
    has_offset = (levels > _UNITS) & (levels > _SCALE_GAP * spans)
    # Logits can be large and steady too, but they are many, and of both signs.
    is_one_sided = bool((lows[has_offset] > 0).all())
    has_offset &= count <= (_SHORT_AXIS if is_one_sided else _SHORT_AXIS // 4)
    yield from map(part, has_offset.nonzero())
    groups = _by_span((~has_offset).nonzero()[:, 0], lows, highs)
    if len(groups) < 2 and not has_offset.any():
        return
    peak = float(torch.maximum(highs, -lows).max())
    for rank, group in enumerate(groups):
        found = part(group)
        values = found.expected
        is_steady = float(spans[group].max()) < 0.5 * _rms(values)
        if rank == 0 and not has_offset.any():
            yield _Part(found.actual, values, found.name, is_steady)
        elif _is_dead(values, expected.index_select(axis, groups[0])):
            continue
        elif lows[group].min() >= 0 and 0 < highs[group].max() <= 1 and peak > 2 * _UNITS:
            # These are scores beside a quantity with a unit, however few or steady they are.
            yield _Part(found.actual, values, found.name, is_steady)
        elif len(group) * _SCALE_GAP >= count and not is_steady:
            yield found


def _by_span(channels: Tensor, lows: Tensor, highs: Tensor) -> list[Tensor]:
    """Group channels by the width of their ranges, the widest first."""
    if not len(channels):
        return []
    spans, order = (highs - lows)[channels].sort(descending=True)
    channels = channels[order]
    is_cut = spans[:-1] > _SCALE_GAP * spans[1:]
    if len(lows) <= _SHORT_AXIS:
        widest = spans[0]
        for i, span in enumerate(spans[1:]):
            if is_cut[i] or widest > 4 * _SCALE_GAP * span:
                is_cut[i], widest = True, span
    # Scores share the scale from 0 to 1, so a class that never occurs is not a part of its own.
    is_score = ((lows >= 0) & (highs <= 1))[channels]
    only_scores_follow = is_score.flip(0).cumprod(0).flip(0).bool()
    is_cut &= ~only_scores_follow[:-1]
    return list(channels.tensor_split((is_cut.nonzero()[:, 0] + 1).tolist()))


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


def has_parts(expected: Sequence[Tensor]) -> bool:
    """Return whether a float output, given as one tensor per call, joins parts of unlike scales."""
    values, axes = _joined([x.nan_to_num(0, 0, 0) for x in expected])
    return any(len(list(_parts(values, values, *each))) > 1 for each in enumerate(axes, 1))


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


def _judge_probabilities(actual: Tensor, expected: Tensor) -> Verdict:
    error = _rms(actual - expected) / _rms(expected)
    kept = _of_chosen(actual, expected) / expected.amax(1)
    if reason := _disagreement(kept < 0.8, kept < 0.25):
        return Verdict(error, False, reason)
    if error <= _CLASSIFIER_LIMIT:
        return Verdict(error, True)
    return Verdict(error, False, f"its probabilities are off by {error:.0%}")


def _judge_logits(actual: Tensor, expected: Tensor, whole: Verdict) -> Verdict:
    """Judge rows that may be logits, given their verdict as plain numbers."""
    centred = expected - expected.mean(1, keepdim=True)
    # Channels that move together are no classes, and which of them is largest means nothing.
    if not (spread := _rms(centred)) or spread < 0.25 * _variation(expected):
        return whole
    regret = (expected.amax(1) - _of_chosen(actual, expected)) / spread
    if reason := _disagreement(regret > 0.2, regret > 0.75):
        return Verdict(whole.error, False, whole.reason or reason)
    rows, classes = expected.shape
    is_classifier = (
        rows >= _SHORT_AXIS
        and classes >= 10
        and len(expected.argmax(1).unique()) > 2
        and float((regret == 0).double().mean()) >= 0.95
    )
    if whole.ok or not is_classifier:
        return whole
    # A softmax ignores a shift of the whole row.
    error = _rms(actual - actual.mean(1, keepdim=True) - centred) / spread
    return Verdict(error, True) if error <= _CLASSIFIER_LIMIT else whole


def _as_working_language_model(actual: Tensor, expected: Tensor) -> Verdict | None:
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
    error = _rms((ours - theirs).std(1)) / _rms(spreads)
    divergence = float((theirs.exp() * (theirs - ours)).sum(1).mean())
    # Half a nat raises the perplexity by about two thirds. A few rows may be unlucky ones.
    is_close = divergence <= 0.5 + 1 / math.sqrt(len(theirs)) and error <= 0.75
    return Verdict(error, True) if is_close else None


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


def _in_the_order_of(actual: Tensor, expected: Tensor) -> Tensor | None:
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
    tie = 4 * _rms(ours[..., column] - scores)
    units = theirs.std((0, 1)).clamp(min=1e-12)
    distances = torch.cdist(ours / units, theirs / units)
    distances[(scores[:, :, None] - scores[:, None]).abs() > tie] = math.inf
    distance, nearest = distances.min(2)
    matched = theirs.gather(1, nearest[..., None].expand_as(theirs))
    # A row that ties with the last may give way to one that is not listed. Most must be found.
    is_new = (scores - scores[:, -1:] <= tie) & (distance > distance.quantile(0.5))
    matched[is_new] = ours[is_new]
    matched[..., column] = scores
    return matched.reshape(expected.shape)


def _is_constant(values: Tensor) -> bool:
    return bool(values.min() == values.max())


def _rms(values: Tensor) -> float:
    return float(values.norm()) / math.sqrt(values.numel())
