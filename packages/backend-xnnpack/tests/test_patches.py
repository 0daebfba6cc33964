"""Convolutions as matrix products of patches (im2col): always right, and used where faster."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing

AVX2 = {"tune_for": "avx2"}


@pytest.fixture
def count_windowed(emitted_nodes):
    """Return a function that checks a model and counts its file's non-pointwise convolutions."""
    names = ("window_height", "window_width", "stride_height", "stride_width")

    def count(model, *inputs, **settings):
        emitted_nodes.clear()
        report = testing.check(model, *inputs, target="xnnpack", **settings).report
        assert report.delegate_calls == 1
        # A dynamic file reads and compares its input's sizes.
        size_checks = (
            ("aten::sym_size", "executorch_prim::") if "dynamic_shapes" in settings else ()
        )
        assert all(name.startswith(size_checks) for name in report.kernel_calls)
        convs = [fields for kind, fields in emitted_nodes if kind == "conv"]
        geometries = [{fields[name] for name in names} for fields in convs]
        assert geometries
        return sum(each != {1} for each in geometries)

    return count


def test_patches_that_are_nearly_free_are_the_default(count_windowed):
    conv, x = nn.Conv2d(3, 192, 16, stride=16), randn(1, 3, 224, 224)
    assert count_windowed(conv, x) == 0
    assert count_windowed(conv, x, options={"patches": False}) == 1
    assert count_windowed(conv, x, optimize="size") == 1


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv2d(64, 128, 3, stride=2, padding=1), (1, 64, 28, 28)),
        (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
        (nn.Conv1d(64, 64, 5, padding=2), (1, 64, 200)),
    ],
    ids=["strided", "within_winograd", "conv1d"],
)
def test_tuning_for_avx2_leaves_no_window(count_windowed, conv, shape):
    assert count_windowed(conv, randn(shape)) > 0
    assert count_windowed(conv, randn(shape), options=AVX2) == 0


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv2d(3, 8, 3, stride=2), (1, 3, 96, 96)),
        (nn.Conv2d(64, 64, 3, dilation=2), (1, 64, 12, 12)),
        (nn.Conv2d(64, 64, 3, groups=2), (1, 64, 12, 12)),
        (nn.Conv1d(64, 256, 64), (1, 64, 1200)),
    ],
    ids=["few_channels", "dilated", "grouped", "over_16_mb"],
)
def test_other_convolutions_keep_their_windows(count_windowed, conv, shape):
    assert count_windowed(conv, randn(shape), options=AVX2) == 1


@pytest.mark.parametrize("seed", range(10))
def test_any_window_stride_and_padding(count_windowed, force_forms, seed):
    force_forms(lambda site: "patches")
    pick = random.Random(seed)
    layers = [
        (
            randn(3, 2, pick.randint(1, 7), pick.randint(1, 7)),
            (pick.randint(1, 4), pick.randint(1, 4)),
            [pick.randint(0, 3) for _ in range(4)],
        )
        for _ in range(6)
    ]
    layers.append((randn(3, 2, 2, 3), (2, 3), [0] * 4))
    bias = randn(3)

    def model(x):
        results = [F.conv2d(F.pad(x, sides), w, bias, stride) for w, stride, sides in layers]
        return results[0].relu(), *results[1:]

    x = randn(2, 2, pick.randint(7, 12), pick.randint(7, 12))
    dynamic = {
        "dynamic_shapes": ({0: torch.export.Dim("batch", min=1, max=3)},),
        "then": [(x[:1],)],
    }
    assert count_windowed(model, x, **(dynamic if seed % 2 else {})) == 0


def test_an_unknown_processor_is_refused_with_the_choices():
    with pytest.raises(ld.LowerdeckError, match=r"`tune_for` cannot be 'sse'.*any.*avx2"):
        ld.compile(nn.ReLU(), (randn(2),), "xnnpack", options={"tune_for": "sse"})
