"""Every form of a dense convolution gives PyTorch's result on the runtime."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nn, randn

from lowerdeck import testing


def test_every_form_of_a_3x3_layer(check_every_form):
    model = nn.Sequential(nn.Conv2d(8, 3, 3, padding=1), nn.ReLU())
    settings = {"options": {"assume_finite": True}, "tolerance": 1e-5}
    reports = check_every_form("convolution", model, randn(1, 8, 7, 10), **settings)
    assert {"patches", "shifts", "winograd-4x1-shifts", "winograd-4x4"} < reports.keys()
    assert all((each.delegate_calls, each.kernel_calls) == (1, {}) for each in reports.values())


@pytest.mark.parametrize("seed", range(8))
def test_shifts_at_any_window_stride_and_padding(check, force_forms, seed):
    force_forms(lambda site: "shifts")
    pick, layers = random.Random(seed), []
    for _ in range(6):
        stride = pick.choice([(1, 1), (1, 1), (2, 2), (1, 2), (3, 1), (1, 4)])
        window = [pick.randint(1, 5), pick.randint(1, 5)]
        axis = pick.randrange(2)
        window[axis] = max(window[axis], stride[axis] + 1)
        sides = [pick.randint(0, 3) for _ in range(4)]
        outputs = pick.randint(1, 3)
        layers.append((randn(outputs, 8, *window), randn(outputs), stride, sides))

    def model(x):
        results = [F.conv2d(F.pad(x, sides), w, bias, stride) for w, bias, stride, sides in layers]
        return results[0].relu(), *results[1:]

    x = randn(2, 8, pick.randint(5, 9), pick.randint(5, 9))
    shapes = ({0: torch.export.Dim("batch", min=1, max=3)},)
    check(model, x, **({"dynamic_shapes": shapes, "then": [(x[:1],)]} if seed % 2 else {}))


def test_shifts_where_some_taps_read_only_padding(check, force_forms):
    force_forms(lambda site: "shifts")
    weight = randn(2, 8, 1, 3)
    check(lambda x: F.conv2d(F.pad(x, (2, 0, 1, 0)), weight, stride=2), randn(1, 8, 1, 1))
    check(lambda x: F.conv2d(F.pad(x, (2, 0)), weight, stride=2), randn(1, 8, 1, 1))


@pytest.mark.parametrize("stride", [1, 2])
def test_shifts_spread_no_infinity(force_forms, stride):
    force_forms(lambda site: "shifts")
    conv, x = nn.Conv2d(8, 2, 3, stride, padding=1), randn(1, 8, 6, 6)
    x[0, 3, 2, 5] = inf
    program = testing.check(conv, randn(1, 8, 6, 6), target="xnnpack")
    torch.testing.assert_close(program.run(x), conv(x))


@pytest.mark.parametrize("form", ["blocks", "winograd-2x1-blocks"])
def test_blocks_of_channels(check, force_forms, emitted_nodes, form):
    force_forms(lambda site: form if form in site.forms else None)
    model = nn.Sequential(nn.Conv2d(704, 100, 3, padding=1), nn.ReLU())
    check(model, randn(1, 704, 6, 6), options={"assume_finite": True})
    assert {fields["group_outputs"] for kind, fields in emitted_nodes if kind == "conv"} == {32, 4}


@pytest.mark.parametrize("window", [1, 3])
def test_tail_of_channels(check, force_forms, emitted_nodes, window):
    force_forms(lambda site: "tail")
    check(nn.Sequential(nn.Conv2d(64, 72, window), nn.ReLU()), randn(2, 64, 5, 4))
    assert [fields["group_outputs"] for kind, fields in emitted_nodes if kind == "conv"] == [64, 8]
    assert "clamp" not in dict(emitted_nodes)


def widths_of(emitted_nodes):
    return [(kind, fields["group_outputs"]) for kind, fields in emitted_nodes if "conv" in kind]


@pytest.mark.parametrize(
    ("form", "conv", "emitted"),
    [
        ("indirect", nn.Conv2d(5, 40, 1), ("conv_transpose", 40)),
        ("indirect", nn.Conv2d(5, 40, 1, padding=1), ("conv", 40)),
        ("full_tile", nn.Conv2d(5, 17, 1), ("conv", 32)),
        ("full_tile", nn.Conv2d(5, 72, 1), ("conv", 80)),
        ("full_tile", nn.Conv2d(5, 31, 3, stride=2, padding=1), ("conv", 32)),
        ("pairs", nn.Conv2d(5, 16, 3, padding=1), ("conv", 32)),
        ("pairs", nn.Conv2d(5, 3, (2, 7), stride=(3, 2), padding=(0, 3)), ("conv", 6)),
    ],
)
def test_forms_for_the_wide_kernel(check, force_forms, emitted_nodes, form, conv, emitted):
    force_forms(lambda site: form)
    x, shapes = randn(2, 5, 9, 12), ({0: torch.export.Dim("batch", min=1, max=3)},)
    settings = {"dynamic_shapes": shapes, "then": [(x[:1],)], "options": {"assume_finite": True}}
    check(nn.Sequential(conv, nn.ReLU()), x, **settings)
    assert widths_of(emitted_nodes) == [emitted]
    assert "clamp" not in dict(emitted_nodes)


@pytest.mark.parametrize("seed", range(8))
def test_pairs_at_any_window_stride_and_padding(check, force_forms, emitted_nodes, seed):
    force_forms(lambda site: "pairs")
    pick = random.Random(seed)
    stride, sides = [pick.randint(1, 2) for _ in range(2)], [pick.randint(0, 3) for _ in range(4)]
    weight = randn(pick.choice([1, 7, 16]), 3, pick.randint(1, 4), 3 * stride[1] + seed % 3)
    width = 11 * stride[1] + weight.shape[3] - sum(sides[:2]) + pick.randrange(stride[1])
    x, options = randn(2, 3, 8, width), {"assume_finite": True}
    check(lambda x: F.conv2d(F.pad(x, sides), weight, stride=stride), x, options=options)
    assert widths_of(emitted_nodes) == [("conv", 2 * len(weight))]


@pytest.mark.parametrize(("tune_for", "outputs"), [("any", 24), ("avx2", 32), ("arm", 24)])
def test_only_avx2_fills_a_tile_without_timing(check, emitted_nodes, tune_for, outputs):
    check(nn.Conv2d(96, 24, 1), randn(1, 96, 28, 28), options={"tune_for": tune_for})
    assert widths_of(emitted_nodes) == [("conv", outputs)]


def test_pairs_are_not_offered_where_they_would_spread_an_infinity(check_every_form):
    layer = nn.Conv2d(5, 16, 3, padding=1)
    assert "pairs" not in check_every_form("convolution", layer, randn(1, 5, 8, 8))


@pytest.mark.parametrize(("outputs", "form"), [(48, "indirect"), (24, "full_tile")])
def test_a_linear_layer_has_forms_for_the_wide_kernel(check_every_form, outputs, form):
    assert list(check_every_form("linear", nn.Linear(8, outputs), randn(2, 9, 8))) == [
        "plain",
        form,
    ]


def test_a_linear_layer_gains_no_weights_when_size_matters(check_every_form):
    reports = check_every_form("linear", nn.Linear(8, 40), randn(18, 8), optimize="size")
    assert list(reports) == ["plain", "indirect"]


@pytest.mark.parametrize(("tune_for", "layers"), [("any", 2), ("avx2", 1), ("arm", 1)])
def test_only_a_deep_layer_for_avx512_has_a_tail(check, emitted_nodes, tune_for, layers):
    check(nn.Conv2d(512, 208, 1), randn(1, 512, 14, 14), options={"tune_for": tune_for})
    check(nn.Conv2d(64, 208, 1), randn(1, 64, 14, 14), options={"tune_for": tune_for})
    assert sum(kind == "conv" for kind, _ in emitted_nodes) == layers + 1


@pytest.mark.parametrize(
    ("form", "conv"),
    [
        ("transposed", nn.Conv2d(512, 256, 1)),
        ("transposed", nn.Conv2d(512, 32, 3, stride=2, padding=1)),
        ("winograd-2x1-transposed", nn.Conv2d(512, 90, 3, padding=1)),
    ],
    ids=["pointwise", "strided", "winograd"],
)
def test_filters_as_the_left_operand(check, force_forms, emitted_nodes, form, conv):
    force_forms(lambda site: form)
    x, shapes = randn(2, 512, 7, 7), ({0: torch.export.Dim("batch", min=1, max=3)},)
    settings = {"dynamic_shapes": shapes, "then": [(x[:1],)], "options": {"assume_finite": True}}
    check(nn.Sequential(conv, nn.ReLU()), x, **settings)
    kinds = [kind for kind, _ in emitted_nodes]
    assert "conv" not in kinds
    assert kinds.count("batch_matmul") == (4 if "winograd" in form else 1)


@pytest.mark.parametrize(("channels", "window", "stride"), [(3, 3, 2), (3, 9, 8)])
def test_both_forms_of_an_int8_stem_give_the_same_result(force_forms, channels, window, stride):
    conv, x = nn.Conv2d(channels, 4, window, stride, padding=1), randn(1, channels, 16, 16)
    results = []
    for form in ("direct", "folded"):
        force_forms(lambda site, form=form: form)
        program = testing.check(conv, x, target="xnnpack", quantize="int8")
        assert [each.form for each in program.report.choices.made.values()] == [form]
        results.append(program.run(x))
    assert torch.equal(*results)
