"""Special values, long sums, exact powers and integers come out as in PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn

import lowerdeck as ld
from lowerdeck import testing

pytestmark = pytest.mark.usefixtures("cc")

SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.0])


def run(model, *inputs):
    return ld.compile(testing.as_module(model), inputs, "hifi4").run(*inputs)


def assert_same(model, *inputs, tolerance=0.0):
    actual, expected = run(model, *inputs), model(*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_special_values(*shape):
    return torch.where(rand(shape) < 0.06, SPECIAL[randint(3, shape)], randn(shape))


def test_every_pair_of_special_values():
    def model(a, b):
        return (
            *(a.minimum(b), a.maximum(b), a.fmax(b), a.clamp(min=b), torch.where(a > 0, a, b)),
            *(a == b, a != b, a <= b, a >= b, a < b, a.isnan(), a.isinf(), a.isfinite(), a.bool()),
            *(a == 0, a != 1.5, a <= 0, a >= -math.inf, a == math.inf, a.nan_to_num()),
            *(a.maximum(torch.tensor(0.25)), a.minimum(torch.tensor(0.25)), a.relu(), a.trunc()),
        )

    assert_same(model, SPECIAL[:, None], SPECIAL)


def test_max_min_and_sort_of_special_values():
    def model(x):
        return (
            *(x.amax(1), x.amin(2), x.amax((0, 2)), x.argmax(1), x.argmin(2), *x.max(2), *x.min(0)),
            *(*x.sort(stable=True, dim=2), x.sort(1, descending=True)[0], x.topk(3)[0]),
        )

    assert_same(model, with_special_values(3, 5, 9))


def test_pools_and_sums_of_special_values():
    def model(x):
        return (
            *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, dilation=2), F.max_pool1d(x[0], 2)),
            *(F.max_pool2d(x[:, :1], 2, ceil_mode=True), F.max_pool2d(x[..., :2], 3, 1, 1)),
            *(F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x[..., :2], 3, 1, 1)),
            *(x.sum(2), x.mean(3), x.cumsum(3), F.layer_norm(x, (9,)), F.rms_norm(x, (9,))),
        )

    assert_same(model, with_special_values(2, 3, 7, 9), tolerance=1e-5)


def test_a_mean_of_ones_is_one():
    def model(x):
        pools = [F.avg_pool2d(x, side, 3) for side in ((1, 41), (7, 7), (5, 11), (4, 4))]
        padded = F.avg_pool2d(x, (3, 47), 2, (1, 9), count_include_pad=False)
        small = F.avg_pool2d(x[..., :1, :41], (3, 81), 1, (1, 40), count_include_pad=False)
        return *pools, padded, small, x.mean(), x.mean(2), x.mean(3), x[..., :41].mean((1, 3))

    assert all((y == 1).all() for y in run(model, torch.ones(1, 3, 55, 61)))


def test_long_sums_are_as_accurate_as_pytorchs():
    def model(x):
        columns, row = x.view(-1, 3), x.view(1, -1)
        return (
            *(x.sum(), x.mean(), columns.sum(0), columns.mean(0), x.var(), x.norm()),
            *(x.cumsum(0)[::9973], columns.cumsum(0)[-1], x.softmax(0)[:9], row @ row.t()),
            *(F.layer_norm(x, x.shape)[:99], F.rms_norm(x, x.shape)[:99]),
        )

    x = (rand(1_500_000) * 40 + 180).round() / 255
    for ours, exact in zip(run(model, x), model(x.double()), strict=True):
        testing.assert_close(ours, exact.float(), 2e-6)


def test_matmul_over_a_long_inner_dimension(check):
    layer = nn.Linear(5000, 3)

    def model(a, b):
        return F.linear(a, layer.weight, layer.bias), a @ b.mT, a[:, None] @ b.mT, a @ b.mT.exp()

    assert "ld_sum_f32" in check(model, randn(2, 4, 5000), randn(2, 3, 5000))["linear"]


def test_a_rounded_rsqrt_is_a_division(check):
    assert check(lambda x: x.rsqrt().long(), 0.25 ** torch.arange(9))["rsqrt"] == {"ld_rsqrt_f32"}


def test_a_constant_row_has_a_norm_of_zero():
    x = (1000 * rand(9, 1)).expand(9, 77).contiguous()
    assert not run(lambda x: F.layer_norm(x, (77,)), x).any()


def test_exact_powers_and_roots_survive_floor():
    def model(base, exponent, square, half):
        powers = base**exponent, 10 ** exponent[:, :1], square**half, square.sqrt()
        powers += (1 / square).rsqrt(), (base**3) ** (1 / 3), (2**base).log2()
        return *(y.floor() for y in powers), 2.0**-exponent

    base, exponent = torch.arange(1.0, 25), torch.arange(6.0)[:, None]
    assert_same(model, base, exponent, torch.arange(1.0, 999) ** 2, torch.tensor(0.5))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_sums_and_products_keep_every_bit(self_test, dtype):
    def model(x, index):
        return (
            *(x.sum(0), x.sum(1, dtype=dtype), x.cumsum(1, dtype=dtype), x.prod(1, dtype=dtype)),
            *(
                x.scatter_add(1, index, x),
                x.amax(1),
                x.sort(1)[0],
                x.clamp(-(2**30) - 1, 2**30 + 1),
            ),
        )

    limits = torch.iinfo(dtype)
    inputs = randint(limits.min, limits.max, (3, 20), dtype=dtype), randint(20, (3, 20))
    program = testing.check(model, *inputs, target="hifi4")
    assert self_test(program, sanitized=True) == 0


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_quantized_sums_do_not_overflow(check, scheme):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(90_000, 2)
            nn.init.constant_(self.layer.weight, 1e-3)

        def forward(self, x):
            return self.layer(x), x @ x.t(), x.sum(1), x.mean(1)

    x = rand(2, 90_000) * 0.01 + 1
    # The sums differ by less than one step of an 8-bit output, which a compile would refuse.
    check(Model(), x, quantize=ld.Quantize(scheme, [(x,)], io=scheme, check=False))
