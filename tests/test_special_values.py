"""Infinity and NaN reach the results that they reach in PyTorch, on each target and processor."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, nn, randn

import lowerdeck as ld
from lowerdeck import testing

IMAGE = (2, 3, 9, 11)
CHECKERED = torch.arange(99).reshape(9, 11) % 4 == 1


@pytest.fixture
def check_xnnpack(on_phone):
    return functools.partial(check, target="xnnpack")


def sprinkled(shape, share, *specials):
    x, draws = randn(shape), torch.rand(shape)
    for place, special in enumerate(specials):
        x[(draws / share).floor() == place] = special
    return x


def special_calls(shape=IMAGE):
    mixes = [(0.02, inf), (0.02, nan), (0.02, inf, -inf, nan), (0.25, inf, -inf, nan, 0.0)]
    return [(sprinkled(shape, *mix),) for mix in mixes]


def check(model, calls=None, **settings):
    torch.manual_seed(0)
    first, *others = calls or special_calls()
    return testing.check(model, *first, then=others, **settings)


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.max_pool2d(x.relu(), 2, ceil_mode=True),
        F.max_pool3d(x, 2),
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x.abs(), 2).clamp(0, 1),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool1d(x[0], 14),
        F.adaptive_avg_pool3d(x, (2, 4, 3)),
        F.adaptive_max_pool2d(x, (4, 5)),
    )


def resizes(x):
    return (
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, (9, 20), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x[0], 25, mode="linear"),
        F.interpolate(x[None], (3, 5, 20), mode="trilinear"),
        F.interpolate(x, (18, 5), mode="bicubic"),
        F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
        F.interpolate(x, (18, 4), mode="bicubic", antialias=True),
    )


def extremes(x):
    return (
        x.amin((0, 2)),
        x.max(1),
        x.min(3),
        x.argmax(),
        torch.maximum(x, x.flip(0)),
        torch.minimum(x[..., :1], x),
        torch.maximum(x[0, 0, 0, 0], x),
        x.logsumexp(3),
        x.log_softmax(3),
    )


def masks(x):
    ramp = torch.ones(IMAGE).cumsum(2)
    # Where every visible score is minus infinity, PyTorch's result depends on its kernel.
    keys = torch.cat([ramp[:, :, :1], x[:, :, 1:]], 2)
    return (
        x.tril(),
        x.masked_fill(CHECKERED, -inf),
        x.masked_fill(CHECKERED[0], -3.0),
        x.masked_fill(CHECKERED[:, :1], 2.0),
        F.scaled_dot_product_attention(ramp.sin(), keys, ramp, is_causal=True),
    )


def functions(x):
    unary = torch.sqrt, torch.rsqrt, torch.log, torch.log2, torch.exp2, torch.erf, torch.log1p
    return *(function(x) for function in unary), x ** (1 / 3), x[0, 0, 0, 0].exp()


def lookups(x):
    grid = torch.linspace(-1.6, 1.6, 120).reshape(2, 2, 5, 6).movedim(1, 3)
    image, special_grid = torch.arange(80.0).reshape(2, 2, 4, 5), x.movedim(1, 3)[..., :2]
    return (
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
        F.grid_sample(x, grid, align_corners=False),
        F.grid_sample(image, special_grid, align_corners=False),
        F.grid_sample(image, special_grid, "nearest", "border", align_corners=False),
    )


DELEGATED = [pools, resizes, extremes, masks, functions]


@pytest.mark.parametrize("model", DELEGATED)
def test_in_xnnpack(check_xnnpack, model):
    check_xnnpack(model)


def test_on_the_runtimes_kernels(check_xnnpack):
    check_xnnpack(lookups, fallbacks=None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_in_other_float_types(check_xnnpack, dtype):
    def model(x):
        return F.max_pool2d(x, 3, 2, 1), F.interpolate(x[0], 25, mode="linear"), x.max(1)

    calls = [(x.to(dtype),) for (x,) in special_calls()]
    check_xnnpack(model, calls, fallbacks=None, tolerance=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("target", ["tosa", "hifi4", "litert", "tflite-micro"])
@pytest.mark.parametrize("model", [*DELEGATED, lookups])
def test_on_other_targets(model, target):
    check(model, target=target)


def test_an_infinity_affects_only_its_own_pooling_window_on_tosa():
    check(nn.Sequential(nn.AdaptiveAvgPool2d(5), nn.Hardtanh(0, 10)), target="tosa")


def test_with_a_dynamic_batch(check_xnnpack):
    def model(x):
        return pools(x)[:3], resizes(x)[0], x.tril(), torch.maximum(x, x[:, :1])

    calls = [(sprinkled((batch, *IMAGE[1:]), 0.02, inf, -inf, nan),) for batch in (2, 3, 1)]
    check_xnnpack(model, calls, dynamic_shapes=({0: torch.export.Dim("batch", max=3)},))


def test_roots_and_logarithms_of_the_largest_numbers(check_xnnpack):
    def model(x):
        return x.sqrt(), x.log(), (x.abs() + 1).rsqrt() * 3

    x = torch.tensor([1e-37, 1.0, 4e37, 9e37, 1.7e38, 2.5e38, 3.4e38, inf])
    actual = check_xnnpack(model, [(x,)]).run(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-6, atol=0)


def test_a_subnormal_epsilon_falls_back_to_the_cpu(check_xnnpack):
    def model(x):
        return (x + 1e-40).log(), x / x.clamp(min=1e-45)

    fallbacks = ["add", "log", "clamp", "div"]
    program = check_xnnpack(model, [(torch.tensor([0.0, 2.0]),)], fallbacks=fallbacks)
    assert "subnormal constant, but one is 1e-40" in str(program.report)


def convolutions(count):
    layers = ((nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()) for _ in range(count))
    return nn.Sequential(*(each for pair in layers for each in pair))


def test_winograd_is_not_used_on_layers_that_infinity_reaches(check_xnnpack):
    x = randn(1, 64, 28, 28)
    x[0, 3, 9, 9] = inf
    check_xnnpack(convolutions(1), [(x,)])


@pytest.mark.parametrize(
    ("model", "direct"),
    [
        (convolutions(3), 2),
        (nn.Sequential(convolutions(3), nn.AdaptiveAvgPool2d(1)), 1),
        (nn.Sequential(nn.ReLU6(), convolutions(3)), 1),
    ],
    ids=["dense", "pooled", "bounded"],
)
def test_winograd_takes_the_later_layers(model, direct):
    report = ld.compile(model.eval(), (randn(1, 64, 28, 28),), "xnnpack").report
    assert direct < report.arithmetic / (28 * 28 * 64 * 64 * 9) < direct + 0.55 * (3 - direct)


@pytest.mark.parametrize("target", ["xnnpack", "tosa", "hifi4", "litert", "tflite-micro"])
def test_a_clamp_to_nan_gives_nan(target):
    check(lambda x: (x.clamp(min=nan), x.clamp(-1, nan), x.clamp_max(nan)), target=target)
