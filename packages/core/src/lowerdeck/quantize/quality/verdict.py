"""Decides whether quantization has broken an output, from its values and the float model's.

An output does not say what it means, so that is read from the float values, on five principles:

1. An error counts against how much the output varies, not against its offset (`measures`).
2. Each part with a scale of its own must work alone (`parts`).
3. Rows that may score classes must keep their top class, beyond near ties (`classes`).
4. A difference that no reader would notice is no error (`allowances`).
5. The output of a model with state must still work at the end of the stream (`judge_stream`).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowerdeck.quantize.quality import classes
from lowerdeck.quantize.quality.allowances import in_the_order_of, with_mild_masks
from lowerdeck.quantize.quality.measures import LIMIT, Verdict, is_constant, rms
from lowerdeck.quantize.quality.parts import Part, find_parts

_FEWEST_INTEGERS = 16
"""How many integers it takes to tell their spread, or that they should not all be equal."""
_SHORTEST_STREAM = 32
_DRIFT = 1.25
"""An error drifts if it is this many times larger in the last quarter of a stream than overall."""
_MOST_PIXELS, _MOST_ELEMENTS = 1 << 10, 1 << 22
_SHORTEST_THINNED_AXIS = 32


@torch.no_grad()
def judge(actual: Sequence[Tensor], expected: Sequence[Tensor], is_score: bool = False) -> Verdict:
    """Judge one output of a quantized model against the float model's, given one tensor per call.

    More calls give a sharper verdict: a single number has no variation, and is judged against its
    size. The calls may differ in shape. `is_score` says that the model confines the output to the
    range from -1 to 1, as a sigmoid does.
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
    ours, theirs = with_mild_masks(ours, theirs)
    verdict = _judge_floats(ours, theirs, axes, is_score)
    if verdict.ok:
        return verdict
    if (reordered := in_the_order_of(ours, theirs)) is not None:
        # The best detections may all be of much the same size, which makes that size no offset.
        return _judge_floats(ours, reordered, axes, is_score, by_offset=False)
    return classes.as_working_language_model(ours, theirs) or verdict


def judge_stream(
    actual: Sequence[Tensor], expected: Sequence[Tensor], is_score: bool = False
) -> Verdict:
    """Judge an output of a model with state, over calls in order, as `judge` does.

    An error that builds up in the state is also judged where it has become largest, at the end.
    """
    verdict = judge(actual, expected, is_score)
    if not verdict.ok or len(expected) < _SHORTEST_STREAM or not expected[0].is_floating_point():
        return verdict
    pairs = zip(actual, expected, strict=True)
    errors = torch.stack([(ours - theirs).nan_to_num(0, 0, 0).norm() for ours, theirs in pairs])
    growth = rms(errors[-len(errors) // 4 :]) / (rms(errors) or 1.0)
    if growth < _DRIFT or (error := verdict.error * growth) <= LIMIT:
        return verdict
    return Verdict(error, False, f"it drifts, and ends off by {error:.0%} of its variation")


def judge_beside_usual(
    rule: Callable[[Sequence[Tensor], Sequence[Tensor]], Verdict],
    usual_variation: float,
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
) -> Verdict:
    """Judge a few numbers by a rule, but pass an error that is small beside their usual variation.

    In one call, such numbers may lie near zero or near each other by chance.
    """
    verdict = rule(actual, expected)
    if verdict.ok or verdict.error == math.inf:
        return verdict
    errors = torch.cat([(x - y).flatten() for x, y in zip(actual, expected, strict=True)])
    error = rms(errors) / usual_variation
    return Verdict(error, True) if error <= LIMIT else verdict


def has_parts(expected: Sequence[Tensor]) -> bool:
    """Return whether a float output, given as one tensor per call, joins parts of unlike scales."""
    values, axes = _joined([x.nan_to_num(0, 0, 0) for x in expected])
    return any(len(find_parts(values, values, *each)) > 1 for each in enumerate(axes, 1))


def _judge_integers(actual: Tensor, expected: Tensor) -> Verdict:
    """Judge indices, masks or counts. A near tie can change an index by any amount."""
    share = float((actual != expected).double().mean())
    if is_constant(actual) and (expected != actual[0]).sum() >= _FEWEST_INTEGERS:
        return Verdict(1.0, False, "it is constant")
    if len(expected) >= _FEWEST_INTEGERS and (spread := float(expected.double().std())):
        # Rounded quantities, such as pixels, differ often but by little.
        share = min(share, rms(actual.double() - expected.double()) / spread)
    if share <= LIMIT:
        return Verdict(share, True)
    return Verdict(share, False, f"{share:.0%} of its elements differ")


def _judge_floats(
    actual: Tensor, expected: Tensor, axes: Sequence[int], is_score: bool, by_offset: bool = True
) -> Verdict:
    """Judge joined calls. `axes` has the output's own number for each axis after the first."""
    for axis in range(1, expected.dim()):
        if (theirs := classes.probabilities(expected, axis)) is not None:
            ours = actual if expected.min() >= 0 else actual.exp()
            return classes.judge_probabilities(*(classes.as_rows(x, axis) for x in (ours, theirs)))
    by_axis = [find_parts(actual, expected, *each, by_offset) for each in enumerate(axes, 1)]
    parts = [Part(actual, expected), *(part for found in by_axis for part in found)]
    as_numbers = max((part.judge(is_score) for part in parts), key=lambda verdict: verdict.error)
    # One part is only what remains beside dead channels, and may still be a classifier's.
    has_unlike_parts = any(len(found) > 1 for found in by_axis)
    if has_unlike_parts or (class_axis := classes.class_axis(expected.shape[1:])) is None:
        return as_numbers
    ours, theirs = (classes.as_rows(x, class_axis + 1) for x in (actual, expected))
    return classes.judge_logits(ours, theirs, as_numbers)


def _joined(calls: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Join calls along a new first axis, which also absorbs the axes whose sizes vary.

    Also return the output's own number for each further axis. A large output is thinned.
    """
    calls = list(map(_with_fewer_pixels, calls))
    first = calls[0]
    axes = [i for i, size in enumerate(first.shape) if all(x.shape[i] == size for x in calls)]
    order = [i for i in range(first.dim()) if i not in axes] + axes
    rows = [x.permute(order).reshape(-1, *(first.shape[i] for i in axes)) for x in calls]
    joined = rows[0] if len(rows) == 1 else torch.cat(rows)
    # The last axis may hold classes, which must all stay.
    longest = max(range(max(joined.dim() - 1, 1)), key=joined.size)
    return _thinned(joined, longest, joined.numel() // _MOST_ELEMENTS).double(), axes


def _with_fewer_pixels(output: Tensor) -> Tensor:
    """Thin the square planes of a large feature map, and keep all its channels."""
    # A table such as [batch, anchors, cells, 85] has its parts on a later axis.
    if output.dim() != 4 or output.size(2) != output.size(3):
        return output
    step = math.isqrt(output.size(2) * output.size(3) // _MOST_PIXELS)
    return _thinned(_thinned(output, 2, step), 3, step)


def _thinned(values: Tensor, axis: int, step: int) -> Tensor:
    step = max(min(step, values.size(axis) // _SHORTEST_THINNED_AXIS), 1)
    return values[(slice(None),) * axis + (slice(None, None, step),)]
