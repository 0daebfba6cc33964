"""Where TOSA's own operators round, overflow or are undefined, the file still matches PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from lowerdeck import testing


def test_float_remainders_at_any_quotient(check):
    def model(x, y):
        return x % y, x.fmod(y), x % 360, x % 0.1, x % 16

    x, y = (torch.randn(size) * 10.0 ** torch.randint(-15, 16, size) for size in ((60, 1), (20,)))
    check(model, x, y, tolerance=0)


def test_floor_division_is_exact_where_a_reciprocal_is_not(check):
    x = torch.randint(-(2**24), 2**24, (200, 1)).float()
    check(lambda x, y: (x // y, x // 3), x, torch.tensor([1.0, -3, 7, 49]), tolerance=0)


def test_a_float16_divisor_whose_reciprocal_overflows(check):
    x = torch.tensor([1e-5, 49, 6e4]).half()
    check(torch.div, x, x.clone(), tolerance=0)


@pytest.mark.parametrize(("count", "scheme"), [(20, None), (20, "int8"), (4200, None)])
def test_the_last_write_to_an_index_wins(check, count, scheme):
    def model(x, indices, values):
        constant = torch.tensor([1, 3, 1])
        return x.index_copy(0, indices, values), x.index_copy(0, constant, values[:3])

    inputs = torch.randn(12, 2), torch.randint(10, (count,)), torch.randn(count, 2)
    check(model, *inputs, quantize=scheme)


def test_nan_propagates_through_max_min_and_pools(check):
    def model(x):
        pools = F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, return_indices=True)
        reduced = x.amax(1), x.amin((2, 3)), x.max(3), x.min(2), x.argmax(), x.argmin(1)
        return x.maximum(x.flip(0)), x.minimum(x.flip(0)), F.avg_pool2d(x, 2), *pools, *reduced

    x = torch.randn(2, 3, 6, 6)
    x[0, 1, 2, 3] = x[1, 0, 0, 0] = x[1, 2, 5, 5] = torch.nan
    check(model, x)


LONG_SUMS = {
    "linear": (lambda x: F.linear(x, torch.ones(2, 140_000)), (1, 140_000), "int8"),
    "matmul": (lambda x: x @ x.T, (1, 50_000), "int8"),
    "int16_matmul": (lambda x: x @ x.T, (1, 140_000), "int16x8"),
    "avg_pool": (lambda x: F.avg_pool2d(x, 300), (1, 1, 300, 600), "int16x8"),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_quantized_sum_of_the_largest_values_does_not_overflow(name):
    function, shape, scheme = LONG_SUMS[name]
    testing.check(function, torch.ones(shape), target="tosa", quantize=scheme)
