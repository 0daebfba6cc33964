"""`mean`, `where`, `minimum`, `maximum`, `pow`, `remainder` and quantized linear, in depth."""

import itertools
import math

import pytest
import torch
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck import testing

SHAPE_PAIRS = [
    ((3, 5), (3, 5)),
    ((3, 5), (5,)),
    ((3, 1), (3, 5)),
    ((3, 1), (1, 5)),
    ((), (2, 3)),
    ((2, 3), ()),
    ((), ()),
    ((2, 1, 4, 1), (3, 1, 5)),
    ((2, 3, 4, 2, 3), (2, 3, 1, 1, 3)),
    # No two axes can be merged, and the kernels take four, so two axes become loops.
    ((2, 1, 3, 1, 2, 1), (1, 3, 1, 2, 1, 4)),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -0.1, 0.5, 2.0, 3.0, -3.0, -2.5, 1e8, 1e-40, 3e38]
SPECIAL += [math.inf, -math.inf, math.nan]


def on_all_pairs(function):
    return lambda *xs: [function(a, b) for a, b in zip(xs[::2], xs[1::2], strict=True)]


def operands(left=randn, right=randn):
    return [x for a, b in SHAPE_PAIRS for x in (left(a), right(b))]


def integer_io(scheme, inputs):
    return ld.Quantize(scheme, [inputs], io="int16" if scheme == "int16x8" else scheme)


def run(function, *inputs):
    return ld.compile(testing.as_module(function), inputs, "hifi4").run(*inputs)


def means(x):
    subsets = (itertools.combinations(range(x.dim()), n) for n in range(1, x.dim() + 1))
    all_axes = list(itertools.chain.from_iterable(subsets))
    return [x.mean(), *(x.mean(axes, keepdim=bool(i % 2)) for i, axes in enumerate(all_axes))]


def test_float_mean_over_any_axes(check):
    kernels = check(lambda x, y: [*means(x), y.mean((0, 2, 4))], randn(2, 3, 4, 9), rand(*[2] * 6))
    assert kernels == {"mean": {"ld_mean_f32", "ld_sum_f32", "elm_div_broadcast_4D_f32xf32_f32"}}


def test_float_mean_of_100000_rows(check):
    assert check(lambda x: (x.mean(), x.mean(0)), rand(100_000, 3)) == {"mean": {"ld_mean_f32"}}


@pytest.mark.parametrize(("scheme", "type"), [("int8", "asym8s"), ("int16x8", "asym16s")])
def test_quantized_mean_over_any_axes(check, scheme, type):
    inputs = rand(2, 3, 4, 9) + 1, rand(2, 60, 50) + rand(2, 1, 1)
    quantize = integer_io(scheme, inputs)
    kernels = check(lambda x, y: [*means(x), y.mean((1, 2))], *inputs, quantize=quantize)
    assert kernels["mean"] == {f"reduce_mean_4D_{type}_{type}"}


def test_quantized_mean_past_the_kernels_limits(check):
    inputs = rand(3, 1031), rand(2, 3, 2, 3, 2)

    def model(prime, many):
        return prime.mean(1), many.mean((0, 2, 4))

    assert "ld_sum_i32" in check(model, *inputs, quantize=integer_io("int8", inputs))["mean"]


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_float_minimum_and_maximum(check, name):
    function = getattr(torch, name)

    def model(*xs):
        return *on_all_pairs(function)(*xs), function(xs[0], torch.tensor(0.25))

    assert check(model, *operands())[name] - {"ld_clamp_f32"} == {f"ld_{name}_f32"}


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_quantized_minimum_and_maximum(check, name):
    inputs = operands(lambda shape: rand(shape) + 1, lambda shape: rand(shape) + 1)
    kernels = check(
        on_all_pairs(getattr(torch, name)), *inputs, quantize=integer_io("int8", inputs)
    )
    assert kernels[name] - {"elm_requantize_asym8s_asym8s"} == {f"elm_{name[:3]}_4D_Bcast_8x8_8"}


def test_integer_minimum_and_maximum(check):
    inputs = operands(*[lambda shape: torch.randint(-(2**40), 2**40, shape)] * 2)
    kernels = check(on_all_pairs(lambda a, b: (a.minimum(b), a.maximum(b))), *inputs)
    assert kernels == {"minimum": {"ld_minimum_i64"}, "maximum": {"ld_maximum_i64"}}


def wheres(*xs):
    triples = [(c, a, b) for c, a, b in zip(xs[::3], xs[1::3], xs[2::3], strict=True)]
    c, a, b = triples[0]
    with_scalars = torch.where(c, a, 2), torch.where(c, 3, b), torch.where(c, 1.5, 0.5)
    return *itertools.starmap(torch.where, triples), *with_scalars


def where_operands(make):
    shapes = [(3, 5), (5,), (3, 1), ()]
    triples = [
        *itertools.product(shapes, shapes[::2], shapes[1:]),
        *((b, a, b) for a, b in SHAPE_PAIRS),
    ]
    return [x for c, a, b in triples for x in (rand(c) < 0.5, make(a), make(b))]


def test_float_where(check):
    kernels = check(wheres, *where_operands(randn))
    assert kernels == {
        "where": {"elm_select_broadcast_4D_32x32_32", "broadcast_8_8", "broadcast_32_32"}
    }


def test_quantized_where(check):
    inputs = where_operands(lambda shape: rand(shape) + 1)
    kernels = check(wheres, *inputs, quantize=integer_io("int8", inputs))
    assert kernels["where"] - {"elm_requantize_asym8s_asym8s"} == {"ld_where_i8"}


def test_pow_of_tensors_and_scalars(check):
    def model(*xs):
        return *on_all_pairs(torch.pow)(*xs), xs[0] ** 1.7, 2.5 ** xs[1], xs[1] ** 7

    assert check(model, *operands(lambda shape: rand(shape) + 0.1)) == {"pow": {"ld_pow_f32"}}


def test_simple_exponents_are_nnlib_kernels(check):
    kernels = check(lambda x: [x**n for n in (2, 3, 0.5, -0.5, -1, -2)], rand(3, 5) + 0.1)
    assert kernels["pow"] == {
        "elm_mul_f32xf32_f32",
        "elm_sqrt_f32_f32",
        "elm_rsqrt_f32_f32",
        "elm_div_broadcast_4D_f32xf32_f32",
    }


def test_remainder_of_tensors_and_scalars(check):
    def model(*xs):
        return (
            *on_all_pairs(torch.remainder)(*xs),
            xs[0] % 0.3,
            xs[0] % -2,
            torch.remainder(5, xs[1]),
        )

    assert check(model, *operands(lambda shape: 9 * randn(shape))) == {
        "remainder": {"ld_remainder_f32"}
    }


def test_integer_pow_and_remainder(check):
    inputs = operands(lambda s: torch.randint(-9, 9, s), lambda s: torch.randint(1, 5, s))
    kernels = check(on_all_pairs(lambda a, b: (a**b, a % b, a % -3)), *inputs)
    assert kernels == {"pow": {"ld_pow_i64"}, "remainder": {"ld_remainder_i64"}}


@pytest.mark.usefixtures("cc")
def test_special_values_of_pow_and_remainder():
    def model(a, b):
        return a**b, a % b, a.minimum(b), a.maximum(b)

    a, b = torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL)
    # In float64 even 3e38 % 1e-40 is exact.
    expected = [y.float() for y in model(a.double(), b.double())]
    torch.testing.assert_close(list(run(model, a, b)), expected, rtol=2e-5, atol=0, equal_nan=True)


@pytest.mark.usefixtures("cc")
def test_remainder_is_exact_next_to_multiples_of_the_divisor():
    divisors = randn(200, 1) * 10.0 ** torch.randint(-5, 5, (200, 1))
    multiples = divisors * torch.randint(-4000, 4000, (200, 50))
    beside = [multiples.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    a = torch.cat([multiples, *beside, multiples * rand(200, 50)], 1)
    assert torch.equal(run(torch.remainder, a, divisors), a % divisors)


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_quantized_pow_and_remainder(check, scheme):
    inputs = rand(4, 30) + 0.5, rand(30) + 2
    quantize = integer_io(scheme, inputs)
    kernels = check(lambda x, y: (x**1.7, x**y, x % y), *inputs, quantize=quantize)
    assert {"ld_table_i8", "ld_pow_f32"} <= kernels["pow"]
    assert not any(name.endswith("f32") for name in kernels["remainder"])


class Linears(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(19, 23, bias=bool(i % 2)) for i in range(5))

    def forward(self, *xs):
        *plain, last = (layer(x) for layer, x in zip(self.layers, xs, strict=True))
        return *plain, last.relu()


@pytest.mark.parametrize(
    ("scheme", "kernel"),
    [
        ("int8", "matmul_v2_per_chan_sym8sxasym8s_asym8s"),
        ("uint8", "matmul_asym8uxasym8u_asym8u"),
        ("int16x8", "conv2d_pointwise_v2_per_chan_sym8sxsym16s"),
    ],
)
def test_quantized_linear(check, scheme, kernel):
    inputs = [randn(*rows, 19) + 1 for rows in ((), (1,), (7,), (2, 3), (2, 1, 2, 3))]
    kernels = {kernel, "fully_connected_asym8uxasym8u_asym8u"} if scheme == "uint8" else {kernel}
    assert check(Linears(), *inputs, quantize=integer_io(scheme, inputs)) == {"linear": kernels}
