"""Operators that TOSA lacks, and that the shared decompositions rewrite into those that it has."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, randn

import lowerdeck as ld
from lowerdeck import testing

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 1e-6, -1e-20, 88.0, -1e20, inf, -inf, nan])


def check_each_element(function, *inputs, rtol):
    program = ld.compile(testing.as_module(function), inputs, target="tosa")
    torch.testing.assert_close(
        program.run(*inputs), function(*inputs), rtol=rtol, atol=0, equal_nan=True
    )


def test_inverse_and_hyperbolic_functions():
    names = ["atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"]

    def model(x):
        return {name: getattr(x, name)() for name in names} | {"atan2": x[:, None].atan2(x)}

    check_each_element(model, torch.cat([SPECIAL, randn(40), randn(20) * 9]), rtol=1e-5)


def test_float_remainders_and_whole_quotients_are_exact():
    def model(x, y):
        return x % y, x.fmod(y), x // y, x % 0.1, x.fmod(-3)

    edges = torch.tensor([0.0, 1.0, -6.0, 0.3, inf, -inf, nan])
    x, y = (
        torch.cat([edges, randn(60) * 100]),
        torch.cat([edges, torch.tensor([0.1, -2]), randn(9)]),
    )
    check_each_element(model, x[:, None], y, rtol=0)


def test_integer_division_toward_zero(check):
    def model(x, y):
        return x.fmod(y), x.div(y, rounding_mode="trunc"), x.sign()

    check(model, torch.arange(-7, 8)[:, None], torch.tensor([-3, -1, 2, 7]))


@pytest.mark.parametrize("length", [1, 6, 13])
def test_sorting_keeps_ties_in_order_and_nan_last(check, length):
    def model(x):
        return x.sort(0), x.sort(dim=0, descending=True, stable=True), (x > 0).argsort(0)

    check(model, SPECIAL[torch.randint(len(SPECIAL), (length, 20))])


def test_topk_by_rounds_and_by_sorting(check):
    def model(x):
        return x.topk(4), x.topk(4, largest=False), x.topk(11), x[0, 2].topk(1), x.topk(2, 0).values

    check(model, torch.stack([SPECIAL[1:][torch.randperm(12)] for _ in range(3)]))


def test_topk_takes_no_element_twice_among_infinities():
    x = torch.tensor([-inf, 1.0, -inf, -inf, -inf])
    program = ld.compile(testing.as_module(lambda x: x.topk(4).indices), (x,), target="tosa")
    assert program.run(x).tolist() == [1, 0, 2, 3]


def test_order_statistics(check):
    def model(x, edges):
        counts = torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True)
        return x.median(1), x.nanmedian(1), x[1].median(), x.kthvalue(2, 0, True), counts

    x = randn(3, 6).round()
    x[0, 2] = nan
    check(model, x, torch.tensor([-1.0, 0.0, 0.5]))


def test_products_cummax_and_cummin(check):
    def model(x):
        return x.prod(), x.prod(1, True), x.cumprod(1), x.round().cummax(1), x.round().cummin(0)

    check(model, randn(3, 7))


def test_scatters_with_indices_that_repeat(check):
    def model(x, i, source):
        reduced = [
            x.scatter_reduce(1, i, source, kind, include_self=keeps)
            for kind, keeps in itertools.product(["prod", "mean", "amax", "amin"], [True, False])
        ]
        added = x.scatter_add(1, i, source), x.index_add(1, i[0], source, alpha=2)
        filled = x.scatter(1, i, 7.0), x.index_fill(1, i[0], 2.0)
        constant = x.index_put((torch.tensor([2, 0, 2]),), x)
        return reduced, added, filled, constant, x.scatter(1, i, source)

    check(model, randn(3, 5), torch.tensor([[0, 4, 0, 1], [2, 2, 2, 3]]), randn(3, 4))


def test_a_large_scatter_is_one_operator(check):
    indices = torch.randperm(5000)[None, :4000]
    operators = check(lambda x, i, y: x.scatter(1, i, y), randn(1, 5000), indices, randn(1, 4000))
    assert operators["SCATTER"] == 1


def test_boolean_masks_and_indices_on_nonadjacent_axes(check):
    def model(x, mask, i, y):
        apart = x.clone()
        apart[i, :, i] = y[:2]
        by_row = x.index_put((mask,), y[0]), x.index_put((mask,), y, accumulate=True)
        return x[i, :, i], apart, by_row, x.masked_scatter(mask[..., None], y)

    mask = torch.tensor([[1, 0, 0], [0, 1, 1], [0, 0, 0]]).bool()
    check(model, randn(3, 3, 3), mask, torch.tensor([2, -3]), randn(3, 3))


def test_embedding_bags(check):
    table = randn(9, 3)

    def model(i, offsets, weights):
        bag = functools.partial(F.embedding_bag, i, table, offsets)
        short = [bag(mode=mode, include_last_offset=True) for mode in ("sum", "mean", "max")]
        return short, bag(mode="sum", per_sample_weights=weights), bag(padding_idx=4)

    check(model, torch.tensor([1, 4, 4, 8, 0, 2]), torch.tensor([0, 2, 2, 5]), randn(6))


def test_pool_indices_and_unpooling(check):
    def model(x):
        peaks, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return (
            F.max_unpool2d(peaks, indices, 3, 2, 1),
            F.max_pool3d(x, 2, (1, 2, 2), 1, (1, 2, 1), ceil_mode=True, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
            F.adaptive_max_pool3d(x, (2, 1, 4), return_indices=True),
        )

    check(model, randn(2, 3, 7, 5).round())


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(check, mode):
    def model(x, grid):
        options = itertools.product(["zeros", "border", "reflection"], [True, False])
        return [F.grid_sample(x, grid, mode, *each) for each in options]

    check(model, randn(2, 3, 4, 5), randn(2, 3, 6, 2) * 2)


def test_small_compositions(check):
    weight = randn(2, 4, 4)

    def model(x, y, counts):
        gaps = torch.where(x > 0, x, nan)
        distances = torch.cdist(x, y), torch.cdist(x, y, 1), x.dist(y, 3), (x * 1e30).hypot(y)
        products = F.bilinear(x, y, weight), torch.addbmm(x[0], weight, weight * y[0], beta=2)
        others = gaps.fmax(y), y.fmin(gaps), x.round(decimals=1), x.sigmoid().logit(0.2)
        return distances, products, others, x.repeat_interleave(counts, 0, output_size=5)

    check(model, randn(3, 4), randn(3, 4), torch.tensor([2, 0, 3]))


def test_grouped_transposed_convolution_with_computed_weights(check):
    convolve = functools.partial(F.conv_transpose2d, stride=2, groups=2)
    check(convolve, randn(1, 4, 3, 3), randn(4, 3, 2, 3))


def test_empty_tensors_are_left_out_of_the_file():
    def model(nothing, x):
        return (
            nothing.exp(),
            torch.cat([x, nothing]) + nothing.sum(0),
            torch.addmm(x[0], nothing.T, nothing),
        )

    program = testing.check(model, randn(0, 3), randn(2, 3), target="tosa")
    file_io = program.report.to_dict()["file_ends"]
    assert [each["name"] for each in file_io] == ["inputs_1", "output_1", "output_2"]


def test_quantized_sorting_stays_in_integers(check_integers):
    x = torch.stack([torch.randperm(9), torch.randperm(9)]) - 3.0
    check_integers(lambda x: (x.topk(3), x.sort()), x, npus=())


def test_quantized_convolution_with_computed_weights(check_integers):
    check_integers(F.conv2d, randn(1, 3, 6, 6), randn(4, 3, 2, 2), npus=["U85"])


def test_what_rounding_would_ruin_is_never_decomposed_in_integers(check):
    x, y = torch.linspace(-1, 1, 24).reshape(1, 3, 4, 2), torch.rand(1, 3, 4, 2) + 0.5
    sample = functools.partial(F.grid_sample, align_corners=False)
    assert check(lambda x, y: sample(y * 2, x), x, y, quantize="int8")["FLOOR"]
