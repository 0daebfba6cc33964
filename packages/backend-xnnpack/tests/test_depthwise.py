import math
import random

import pytest
import torch
from torch import nn

import lowerdeck as ld
from models.conv_blocks import classifier, convnext_block


def depthwise(channels, window, multiplier=1, **geometry):
    kind = nn.Conv1d if isinstance(window, int) else nn.Conv2d
    return kind(channels, multiplier * channels, window, groups=channels, **geometry).eval()


def taps_of(emitted_nodes):
    """Return the taps of each depthwise node, or infinity for one that has no fast kernel."""
    return sorted(
        fields["window_height"] * fields["window_width"] * (fields["group_outputs"] == 1)
        or math.inf
        for kind, fields in emitted_nodes
        if kind == "depthwise_conv"
    )


def test_seven_by_seven_takes_two_large_kernels_and_a_small_one(check, emitted_nodes):
    model = nn.Sequential(nn.LayerNorm(12), depthwise(20, (7, 7), padding=3), nn.ReLU())
    check(model, torch.randn(1, 20, 9, 12))
    assert taps_of(emitted_nodes) == [4, 21, 24]


def test_every_form(check_every_form):
    reports = check_every_form(
        "depthwise", depthwise(5, (7, 7), padding=3), torch.randn(1, 5, 9, 8)
    )
    assert list(reports) == ["whole", "parts-of-9", "parts-of-25"]


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry(check, emitted_nodes, seed):
    draw = random.Random(seed)
    window = draw.choice([(7, 7), (6, 5), (9, 9), (13, 11), (2, 14), (1, 40), (51, 5), (3, 3)])
    stride, dilation = ([draw.randint(1, 3) for _ in window] for _ in range(2))
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True)]
    padding = [draw.choice([0, 1, reach // 2, reach]) for reach in reaches]
    least = [max(reach - 2 * side, 3) for reach, side in zip(reaches, padding, strict=True)]
    multiplier = draw.randint(2, 4) if window == (3, 3) or seed % 4 == 0 else 1
    layer = depthwise(17, window, multiplier, stride=stride, dilation=dilation, padding=padding)
    x = torch.randn(2, 17, *(size + draw.choice([0, 1, 9]) for size in least))
    check(layer, x, options={"assume_finite": seed % 3 > 0})
    assert max(taps_of(emitted_nodes)) <= 25


@pytest.mark.parametrize(("window", "multiplier"), [((7, 7), 1), ((1, 31), 1), ((5, 1), 2)])
def test_infinity_reaches_the_same_results(check, emitted_nodes, window, multiplier):
    x = torch.randn(1, 16, 16, 16)
    x[0, 1, 2, 13], x[0, 2, 8, 0] = math.inf, -math.inf
    check(depthwise(16, window, multiplier, padding="same"), x)
    assert set(taps_of(emitted_nodes)) <= {3, 4, 9, 25}


def test_normalized_classifier_needs_no_overlap(emitted_nodes):
    model = nn.Sequential(convnext_block(8), classifier(8, 3)).eval()
    x = torch.randn(2, 8, 12, 12)
    x[0, 1, 2, 9] = math.inf
    program = ld.compile(model, (x,), "xnnpack")
    assert taps_of(emitted_nodes) == [4, 21, 24]
    result, expected = program.run(x), model(x)
    assert torch.equal(result.isfinite(), expected.isfinite())
    torch.testing.assert_close(result[1], expected[1])


@pytest.mark.parametrize(("window", "padding", "shape"), [(31, 15, (40,)), ((7, 7), 3, (9, 12))])
def test_dynamic_sizes_stay_in_the_delegate(emitted_nodes, window, padding, shape):
    layer = depthwise(8, window, padding=padding)
    sizes = {2 + axis: torch.export.Dim(f"n{axis}", min=2, max=50) for axis in range(len(shape))}
    program = ld.compile(layer, (torch.randn(1, 8, *shape),), "xnnpack", dynamic_shapes=[sizes])
    assert max(taps_of(emitted_nodes)) <= 25
    assert not any("slice" in name for name in program.report.kernel_calls)
    for size in (2, 50):
        x = torch.randn(1, 8, *[size] * len(shape))
        torch.testing.assert_close(program.run(x), layer(x))


@pytest.mark.parametrize("scheme", ["int8", "fp16"])
def test_quantized_layer_gives_the_same_results_in_parts(emitted_nodes, scheme):
    model = nn.Sequential(nn.Conv2d(4, 16, 1), depthwise(16, (7, 7), padding=3), nn.ReLU()).eval()
    x = torch.randn(1, 4, 10, 10)
    quantize = ld.Quantize(scheme, [(x,)] if scheme == "int8" else None)

    def error(**settings):
        emitted_nodes.clear()
        program = ld.compile(model, (x,), "xnnpack", quantize=quantize, **settings)
        return (program.run(x) - model(x)).norm()

    whole = error(options={"split_depthwise": False})
    assert taps_of(emitted_nodes) == [49]
    assert error() <= 1.02 * whole
    assert max(taps_of(emitted_nodes)) <= 25
    error(optimize="size")
    assert taps_of(emitted_nodes) == [49]


@pytest.mark.parametrize("seed", range(6))
def test_whole_rows(check_every_form, seed):
    draw = random.Random(seed)
    channels, height = draw.randint(2, 16), draw.choice([1, 3])
    vertical = {"stride": draw.randint(1, 2), "dilation": draw.randint(1, 2), "padding": seed % 3}
    layer = depthwise(channels, (height, 3), **{key: (x, 1) for key, x in vertical.items()})
    model = nn.Sequential(layer, nn.ReLU6() if seed % 2 else nn.Identity())
    x = 4 * torch.randn(draw.randint(1, 2), channels, draw.randint(5, 9), draw.randint(8, 13))
    assert list(check_every_form("narrow depthwise", model, x)) == ["pixels", "rows"]


def test_large_image_of_few_channels_runs_by_rows_and_spreads_no_infinity(check, emitted_nodes):
    layer, x = depthwise(8, (3, 3), padding=1), torch.randn(1, 8, 48, 48)
    program = check(layer, x)
    assert [fields["groups"] for kind, fields in emitted_nodes if "conv" in kind] == [49 * 8]
    x[0, 1, 5, 0], x[0, 2, 9, -1] = math.inf, -math.inf
    torch.testing.assert_close(program.run(x), layer(x))
