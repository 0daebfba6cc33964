"""The verdict on a quantized output, tested on tensors with known faults."""

import math

import pytest
import torch
from torch import rand, randn

from lowerdeck.quantize.quality.verdict import judge, judge_stream


def rounded(calls, levels=255):
    """Return the calls on one grid, which spans them and zero."""
    low, high = min(0, *(x.min() for x in calls)), max(0, *(x.max() for x in calls))
    step = (high - low) / levels
    return [(x / step).round() * step for x in calls]


def in_int8(calls):
    return judge(rounded(calls), calls)


def pick(*choices):
    return choices[int(torch.randint(len(choices), ()))]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("classes", [1, 3, 80])
@pytest.mark.parametrize("scores", [lambda x: x.sigmoid(), lambda x: 0.01 + x / 1e4])
def test_scores_beside_boxes_are_judged_alone(axis, classes, scores):
    both = torch.cat([rand(4, 2, 50) * 640, scores(randn(classes, 2, 50))]).movedim(0, axis)
    verdict = in_int8([both])
    assert not verdict.ok
    assert verdict.error > 0.9
    named = "channel 4" if classes == 1 else f"channels 4 to {3 + classes}"
    assert verdict.reason.startswith(f"{named} of axis {axis}")
    assert judge([both * (1 + 0.002 * torch.randn_like(both))], [both]).ok


def test_a_class_that_never_occurs_is_not_a_part():
    scores = (randn(1, 4, 200) + torch.tensor([0, 0, -9, -12])[:, None]).sigmoid()
    assert in_int8([scores]).ok


@pytest.mark.parametrize("offsets", [[1013], [-37], [1013, 990], [1013, 20, 0], [48.1, -11.5]])
@pytest.mark.parametrize(("rows", "calls"), [(32, 1), (1, 8)])
def test_a_regression_is_judged_by_its_variation(offsets, rows, calls):
    outputs = [torch.tensor(offsets) + 0.02 * randn(rows, len(offsets)) for _ in range(calls)]
    assert not in_int8(outputs).ok
    assert judge([x + 0.001 * torch.randn_like(x) for x in outputs], outputs).ok


def test_small_values_must_follow_their_movement_unless_they_are_scores():
    values = [0.5 + 0.0005 * randn(32, 1)]
    assert not in_int8(values).ok
    assert judge(rounded(values), values, is_score=True).ok
    assert judge([values[0] + 0.002], values).ok


def test_a_mask_hides_no_error_and_need_only_stay_low():
    logits = randn(16, 10)
    is_forbidden = torch.arange(10) > 7
    expected = [logits.masked_fill(is_forbidden, -1e9)]
    assert not in_int8(expected).ok
    assert judge([logits.masked_fill(is_forbidden, -30)], expected).ok
    assert not judge([logits], expected).ok


def test_one_small_channel_is_a_part_of_a_record_but_not_of_a_vocabulary():
    assert not in_int8([torch.cat([300 * randn(16, 19), randn(16, 1) / 2], 1)]).ok
    assert in_int8([torch.cat([torch.full((16, 1), 0.02), 10 * randn(16, 499)], 1)]).ok


def test_one_number_is_judged_by_its_size_however_often_it_is_repeated():
    number = torch.tensor(1013.0)
    assert judge([number + 2] * 5, [number] * 5).ok
    assert not judge([number / 2], [number]).ok


def test_a_classifier_with_clipped_logits_fails_though_its_error_is_small():
    logits = randn(20, 1000).scatter(1, torch.randint(500, 1000, (20, 1)), 6.0)
    verdict = judge([logits.clamp(max=2.5)], [logits])
    assert verdict.error < 0.2
    assert not verdict.ok
    assert "top class differs" in verdict.reason
    assert not judge([logits[:1].clamp(max=2.5)], [logits[:1]]).ok


@pytest.mark.parametrize("finish", [torch.clone, torch.softmax, torch.log_softmax])
def test_near_ties_may_go_either_way_but_clear_choices_may_not(finish):
    def verdict(lead):
        logits = randn(40, 10) / 2
        logits[:, :2] = torch.tensor([3 + lead, 3])
        pair = logits[:, [1, 0, *range(2, 10)]], logits
        return judge(*([x if finish is torch.clone else finish(x, 1)] for x in pair))

    assert verdict(0.05).ok
    assert not verdict(0.5).ok


def test_a_noisy_classifier_that_keeps_every_class_passes():
    logits = randn(64, 100).scatter(1, torch.randint(100, (64, 1)), 8.0)
    assert judge([logits + 0.5 * randn(64, 100)], [logits]).ok
    embeddings = randn(64, 100)
    assert not judge([embeddings + 0.4 * randn(64, 100)], [embeddings]).ok


def test_a_language_model_is_judged_by_its_probabilities():
    logits = 2 * randn(1, 32, 10_000)
    assert judge([logits + 0.7 * torch.randn_like(logits) + randn(1, 32, 1)], [logits]).ok
    assert not judge([logits + 1.4 * torch.randn_like(logits)], [logits]).ok
    audio = logits / 10
    assert not judge([audio + 0.07 * torch.randn_like(audio)], [audio]).ok


def test_rows_of_a_ranked_table_may_swap_in_a_near_tie():
    scores = torch.tensor([0.9, 0.8, 0.799, 0.7, 0.6, 0.5, 0.4, 0.3])[:, None]
    table = torch.cat([rand(8, 4) * 320, scores], 1)[None]
    swapped = table[:, [0, 2, 1, 3, 4, 5, 6, 7]]
    swapped[0, 7, :4] = 320 - swapped[0, 7, :4]
    swapped[..., 4] = scores[:, 0] + 0.002
    assert judge([swapped], [table]).ok
    swapped[..., :4] = table.flip(1)[..., :4]
    assert not judge([swapped], [table]).ok


def test_the_best_detections_may_all_be_of_one_size():
    scores = torch.linspace(0.9, 0.3, 8)[:, None]
    table = torch.cat([rand(8, 2) * 320, 96 + randn(8, 2), scores], 1)[None]
    assert judge([table + torch.tensor([1, 1, 1, 1, 0.002])], [table]).ok
    assert not judge([table * torch.tensor([1, 1, 1, 1, 0])], [table]).ok


def test_drift_is_judged_at_the_end_of_a_stream():
    stream = list(randn(400, 16))
    drifting = [x + 0.45 * i / 400 for i, x in enumerate(stream)]
    assert judge(drifting, stream).ok
    assert "drifts" in judge_stream(drifting, stream).reason
    assert judge_stream([x + 0.1 for x in stream], stream).ok


def test_integers():
    classes = torch.arange(100) % 10
    assert judge([classes.where(torch.arange(100) > 9, 0)], [classes]).ok
    assert not judge([classes.flip(0)], [classes]).ok
    pixels = torch.randint(250, (100,))
    assert judge([pixels + classes % 2], [pixels]).ok
    found = torch.arange(1000) < 30
    assert judge([found & False], [found]).reason == "it is constant"


def test_shapes_that_vary_and_values_that_are_not_finite():
    calls = [torch.cat([rand(n, 4) * 640, rand(n, 2)], 1) for n in (5, 9, 30)]
    assert in_int8(calls).reason.startswith("channels 4 to 5 of axis 1")
    masked = randn(8, 8).masked_fill(torch.eye(8).bool(), -math.inf)
    assert judge([masked + 0.01], [masked]).ok
    assert judge([masked.clamp(min=-9)], [masked]).error == math.inf
    assert judge([masked[1:]], [masked]).error == math.inf
    assert judge([randn(0, 3)], [randn(0, 3)]).ok
    assert judge([], []).ok


def test_a_huge_output_keeps_its_parts():
    both = torch.cat([rand(1, 4, 1500, 1000) * 640, rand(1, 2, 1500, 1000)], 1)
    assert in_int8([both]).reason.startswith("channels 4 to 5 of axis 1")


def sound_outputs():
    """Return calls of a random layer, some of whose channels are dead or nearly constant."""
    channels = pick(2, 3, 4, 8, 10, 32, 100)
    shape = pick((1, channels), (16, channels), (1, 12, channels), (2, 6, 6, channels))
    gains, biases = 0.5 + rand(channels), randn(channels) / 2
    odd = rand(channels) < 0.25
    odd[:2] = False
    finish = pick(torch.clone, torch.relu, torch.tanh, torch.sigmoid, lambda x: x.softmax(-1))
    if pick(True, False):
        gains[odd] = pick(0, 1e-4)
    else:
        biases[odd] = -3 * gains[odd]
    calls = [finish(randn(shape) * gains + biases) for _ in range(pick(1, 3, 8))]
    return [x.movedim(-1, 1) if x.dim() == 4 else x for x in calls]


def test_sound_outputs_pass_and_lost_ones_fail():
    for seed in range(400):
        torch.manual_seed(seed)
        calls = sound_outputs()
        if not any(x.any() for x in calls):
            continue
        assert (verdict := in_int8(calls)).ok, (seed, verdict)
        assert not judge([torch.zeros_like(x) for x in calls], calls).ok, seed
