"""Float sums and means on every target: accurate when long, and exact on whole numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check

on_float_targets = pytest.mark.parametrize(
    "target", ["xnnpack", "tosa", "hifi4", "litert", "tflite-micro"]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def bright(*shape):
    """Return pixels whose mean is far larger than their spread."""
    return (torch.rand(shape) * 40 + 180).round() / 255


def whole_numbers(*shape):
    """Return small whole numbers, with ones in the first row."""
    x = torch.randint(9, shape).float()
    x[0] = 1
    return x


def check_against_float64(model, x, target, tolerance, then=(), fallbacks=(), **options):
    """Compare with PyTorch in float64, since its long float32 sums are too inexact."""
    module = as_module(model)
    program = ld.compile(module, (x,), target, **options)
    assert {entry.op for entry in program.report.fallbacks} == set(fallbacks)
    for each in (x, *then):
        expected = copy.deepcopy(module).double()(each.double())
        assert_close(program.run(each), [result.float() for result in expected], tolerance)


@on_float_targets
def test_long_sums_of_equal_terms(target):
    def model(x):
        rows = x.T.contiguous()
        return x.sum(), x.sum(0), x.mean(0), rows.sum(1), rows.mean(1), x.norm()

    check_against_float64(model, torch.full((100_003, 3), 0.1), target, 5e-7)


@on_float_targets
def test_long_running_sums(target):
    x, fallbacks = torch.full((50_021, 2), 0.1), ["cumsum"] * (target == "xnnpack")
    check_against_float64(lambda x: [x.cumsum(0)], x, target, 5e-7, fallbacks=fallbacks)


@on_float_targets
def test_norms_of_a_bright_image(target):
    def model(x):
        return (
            F.instance_norm(x),
            F.group_norm(x, 2),
            F.batch_norm(x, None, None, training=True),
            F.layer_norm(x, x.shape[1:]),
            F.rms_norm(x, x.shape[1:]),
            x.var((0, 2, 3)),
        )

    check_against_float64(model, bright(2, 4, 211, 307), target, 5e-6)


@pytest.mark.long
def test_instance_norm_of_twelve_megapixels():
    check(nn.InstanceNorm2d(3), bright(1, 3, 3000, 4000), target="xnnpack", tolerance=5e-6)


@on_float_targets
def test_long_softmaxes_and_products(target):
    def model(x):
        weights = torch.full(x.shape, 0.3).to(x.dtype)
        softmaxes = x.softmax(1), x.log_softmax(1), x.logsumexp(1)
        return *softmaxes, x[0] @ x[1], x @ x.T, x[0] @ x.T, F.linear(x, weights)

    check_against_float64(model, bright(3, 100_003), target, 3e-6)


@on_float_targets
def test_pools_with_large_windows(target):
    def model(x):
        overlapping = F.avg_pool2d(x, 61, 30, 30, count_include_pad=False)
        return F.avg_pool2d(x, 100), F.adaptive_avg_pool2d(x, 2), overlapping

    check_against_float64(model, torch.full((1, 2, 300, 400), 0.1), target, 2e-6)


def test_long_dynamic_sums_stay_in_the_delegate():
    def model(x):
        return F.instance_norm(x), x.sum((2, 3)), x.mean(2), x.flatten(2).softmax(2)

    shapes = (({2: Dim("height", max=3000), 3: Dim("width", max=1000)},),)
    others = [bright(1, 2, 541, 967), bright(1, 2, 2, 3)]
    check_against_float64(
        model, bright(1, 2, 20, 30), "xnnpack", 5e-6, then=others, dynamic_shapes=shapes
    )


def test_long_dynamic_products():
    check_against_float64(
        lambda x: (x @ x.T, x[0] @ x.T, x.T[:, 0] @ x.T),
        bright(3, 20),
        "xnnpack",
        2e-6,
        then=[bright(3, 100_003)],
        fallbacks=["pad"],
        dynamic_shapes=(({1: Dim("length", max=1 << 17)},),),
    )


@on_float_targets
def test_infinity_and_nan_pass_through_a_mean(target):
    x = torch.ones(4, 1000)
    x[0, 0], x[1, 1], x[2, 2] = torch.inf, -torch.inf, torch.nan
    check(lambda x: (x.mean(1), x[:, :41].mean(1)), x, target=target, tolerance=0)


def test_infinity_and_nan_pass_through_a_dynamic_mean():
    x = torch.ones(4, 1000)
    x[0, 0], x[1, 1], x[2, 2] = torch.nan, -torch.inf, torch.inf
    shapes = [{1: Dim("length", max=2000)}]
    check(lambda x: x.mean(1), x, target="xnnpack", tolerance=0, dynamic_shapes=shapes)


@on_float_targets
@settings(max_examples=3, derandomize=True, deadline=None)
@given(counts=st.lists(st.integers(2, 5000), min_size=2, max_size=2))
def test_means_of_whole_numbers_equal_pytorchs(target, counts):
    def model(x):
        parts = [x[:, :count] for count in (41, 100, *counts)]
        return [(part.mean(1), part.T.contiguous().mean(0), part[0].mean()) for part in parts]

    check(model, whole_numbers(3, 5000), target=target, tolerance=0)


@on_float_targets
def test_pools_of_whole_numbers_equal_pytorchs(target):
    def model(x):
        return (
            F.avg_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, (1, 41), 1),
            F.avg_pool2d(x, 7, 2, 3, count_include_pad=False),
            F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
            F.avg_pool2d(x, (41, 47)),
            F.adaptive_avg_pool2d(x, 1),
            F.avg_pool2d(x, 5, 1, 2, divisor_override=1),
            F.avg_pool3d(x, (3, 5, 5), 1, 1),
        )

    check(model, whole_numbers(2, 3, 41, 47), target=target, tolerance=0)


@on_float_targets
def test_a_division_by_the_count_is_not_folded_into_the_sum(target):
    def model(x):
        return x.sum(3, keepdim=True) / 41, F.conv2d(x, torch.ones(1, 2, 5, 5)) / 50

    check(model, whole_numbers(2, 2, 6, 41), target=target, tolerance=0)


def test_dynamic_means_of_whole_numbers_equal_pytorchs():
    def model(x):
        padded = F.avg_pool2d(x, 7, 2, 3, count_include_pad=False)
        across_dynamic_channels = F.avg_pool1d(x[:, 0], 3, 1)
        means = F.adaptive_avg_pool2d(x, 1), x.mean(3), x.mean((0, 2))
        return *means, padded, across_dynamic_channels

    sizes = {
        0: Dim("batch", max=4),
        2: Dim("height", min=8, max=500),
        3: Dim("width", min=8, max=60),
    }
    others = [(whole_numbers(3, 2, 333, 55),), (whole_numbers(1, 2, 8, 8),)]
    x = whole_numbers(2, 2, 41, 47)
    check(model, x, target="xnnpack", then=others, tolerance=0, dynamic_shapes=[sizes])


def test_a_mean_of_more_ones_than_float32_counts():
    check(torch.mean, torch.ones(2**24 + 2**20 + 3), target="xnnpack", tolerance=0)


@pytest.mark.usefixtures("on_phone")
def test_means_on_a_phone():
    def model(x):
        return x.mean((2, 3)), x.mean(3), x.mean(2), F.avg_pool2d(x, 7, 1, 3), F.avg_pool2d(x, 41)

    check(model, whole_numbers(2, 2, 41, 47), target="xnnpack", tolerance=0)


def test_a_layer_norm_of_ones_is_zero():
    check(nn.LayerNorm(100, eps=1e-12), torch.ones(3, 100), target="xnnpack", tolerance=0)


def test_a_pool_before_a_trained_layer_stays_one_node(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1))
    check(model, torch.rand(1, 8, 56, 56), target="xnnpack", dump_to=tmp_path)
    (dump,) = tmp_path.glob("*-split-sums.txt")
    assert dump.read_text().count("mean(") == 1
    assert "div(" not in dump.read_text()


def test_long_sums_on_the_cpu_beside_an_npu():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(2, 4, 1), nn.LayerNorm([24, 25])

        def forward(self, x):
            return self.norm(self.conv(x))

    x = torch.randn(1, 2, 24, 25)
    quantize = ld.Quantize("int8", [(x,)], precision={"norm": "float"})
    program = check(Model(), x, target="ethos-u55-128", quantize=quantize, fallbacks=None)
    # That kernel takes the variance as a difference of two means, which cancels on bright data.
    assert "aten::native_layer_norm.out" not in program.report.kernel_calls
