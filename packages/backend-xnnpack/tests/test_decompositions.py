"""Decomposed operators: those that XNNPACK lacks, and the runtime lacks or runs slowly."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, randn
from torch.export import Dim


def test_erf_expm1_and_log1p_are_right_in_each_element(check):
    def model(x):
        return x.erf(), x.expm1(), x.log1p(), F.logsigmoid(x)

    sizes = torch.logspace(-12, 1.8, 300)
    x = torch.cat([sizes, -sizes, torch.tensor([0.0, -1.0, 1e30, inf, -inf])])
    actual = check(model, x).run(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-5, atol=0, equal_nan=True)


def test_logsumexp_with_infinite_peaks(check):
    x = torch.tensor([[-inf, -inf], [inf, 1.0], [-inf, 3.0], [200.0, 199.0]])
    check(lambda x: (x.logsumexp(1), x[3].logsumexp(0, True)), x)


def test_constant_masks_products_and_distances(check):
    def model(x):
        return x.tril(), (1 / x.floor()).triu(1), x.prod(1), x.cumprod(0), torch.cdist(x, x * 2, 1)

    check(model, randn(5, 7))


def test_convolutions_with_computed_weights(check):
    def model(x, weight, bias):
        grouped = F.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 2), groups=2)
        return (
            grouped,
            F.conv1d(x[:, :2, 0], weight[:, :, 0]),
            F.conv_transpose2d(x, weight, None, 2, 1),
        )

    check(model, randn(2, 4, 7, 6), randn(4, 2, 3, 2), randn(4))


def test_wide_reflection_padding(check):
    check(lambda x: F.pad(x, (200, 131), "reflect"), randn(1, 2, 300))


def test_products_and_sums_over_an_empty_axis(check):
    def model(a, b, x):
        return torch.addmm(x, a, b), a.sum(1, True) - x

    check(model, randn(3, 0), randn(0, 4), randn(3, 4))


def test_sort_keeps_ties_in_order_at_any_length(check):
    def model(x):
        return x.sort(stable=True), x.sort(descending=True, stable=True)

    calls = [torch.tensor([1.0, nan, 0.0, inf])[torch.randint(4, (2, n))] for n in (40, 7)]
    shapes = [{1: Dim("length", min=2, max=50)}]
    check(model, calls[0], then=[calls[1:]], dynamic_shapes=shapes, fallbacks=None)


@pytest.mark.parametrize(
    ("function", "fallbacks"),
    [
        (lambda x: x.sort().values, ["sort"]),
        (lambda x: F.max_pool3d(x, 2, return_indices=True), ["max_pool3d_with_indices"]),
        (lambda x: F.adaptive_max_pool3d(x, (2, 1, 3)), []),
    ],
)
def test_a_decomposition_is_reported_as_the_original_operator(check, function, fallbacks):
    check(function, randn(1, 2, 4, 4, 4), fallbacks=fallbacks)


def test_operators_that_the_runtime_lacks(check):
    def model(x, i):
        grid = x.reshape(1, 2, 2, 1, 3)
        sampled = F.grid_sample(x.reshape(1, 1, 2, 2, 3), grid, align_corners=True)
        bags = F.embedding_bag(i, x, mode="max")
        return sampled, bags, x.median(1), x.scatter_reduce(0, i, x, "amax"), x.round(decimals=-1)

    check(model, randn(3, 4), torch.tensor([[0, 2, 2, 1], [0, 1, 2, 0]]), fallbacks=None)
