"""The everyday operators in float and on plain integers, several to a model."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn

import lowerdeck as ld
from lowerdeck import testing


def in_nnlib(kernels):
    return not any(name.startswith("ld_") for names in kernels.values() for name in names)


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def test_functions_in_nnlib(check):
    model = each(
        *(torch.abs, torch.neg, torch.sin, torch.cos, torch.floor, torch.ceil, torch.round),
        *(torch.sigmoid, torch.tanh, torch.square, torch.reciprocal, F.silu),
        lambda x: (x.abs().sqrt(), x.abs().rsqrt(), x.abs().log(), x.abs().log2().tanh()),
        lambda x: (F.gelu(x, approximate="tanh"), (x * 2).round().div(2).round()),
    )
    assert in_nnlib(check(model, 3 * randn(5, 7)))


def test_a_clamp_runs_in_nnlib_only_after_a_layer(check):
    clamps = torch.relu, F.relu6, F.hardtanh, lambda x: x.clamp(2, 1)
    x, weights = 3 * randn(5, 7), randn(len(clamps), 7, 7)

    def activations(x):
        return [clamp(F.linear(x, w) + x) for clamp, w in zip(clamps, weights, strict=True)]

    assert in_nnlib(check(activations, x))
    assert check(each(*clamps, F.hardswish, F.hardsigmoid), x)["relu"] == {"ld_clamp_f32"}


def test_functions_in_our_own_c(check):
    model = each(
        *(torch.exp, torch.erf, F.gelu, F.elu, F.selu, F.leaky_relu, F.softplus, F.mish),
        *(F.logsigmoid, F.softsign, F.glu, torch.sign, torch.trunc, torch.frac, torch.tan),
        *(torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.expm1, torch.isnan, torch.isinf),
        lambda x: (x.tanh().asin(), x.tanh().acos(), x.abs().log1p(), F.prelu(x, x[0])),
    )
    kernels = check(model, 2 * randn(5, 8))
    assert (kernels["exp"], kernels["gelu"]) == ({"ld_exp_f32"}, {"ld_gelu_f32"})


@pytest.mark.usefixtures("cc")
def test_own_functions_over_the_whole_range():
    sizes = torch.cat([torch.logspace(-38, 38, 2000), torch.linspace(0, 110, 4000)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    exp, erf = ld.compile(testing.as_module(each(torch.exp, torch.erf)), (x,), "hifi4").run(x)
    torch.testing.assert_close(exp, x.exp(), rtol=3e-7, atol=1e-44, equal_nan=True)
    torch.testing.assert_close(erf, x.erf(), rtol=1e-6, atol=1e-44, equal_nan=True)


def test_a_scalar_argument_may_be_computed_at_run_time(check):
    def model(x, indices, mask):
        return x.bitwise_and(mask.item()), x.scatter(1, indices, mask.item())

    kernels = check(model, randint(99, (2, 3)), torch.tensor([[0], [2]]), torch.tensor(5))
    assert kernels["bitwise_and"] == {"ld_bitwise_and_i64"}
    assert "ld_put_i64" in kernels["scatter"]


def test_arithmetic_and_logic_broadcast(check):
    model = each(
        *(torch.add, torch.sub, torch.mul, torch.div, torch.lt, torch.gt),
        lambda a, b: (a <= 0, a >= 1, a == 1, a != 2),
        lambda a, b: (1 - a, a.lerp(b, 0.3), a.masked_fill(b > 0, -9)),
        lambda a, b: ((a > 0) & (b > 0), (a > 0) | (a < -1), ~(a > b)),
    )
    assert in_nnlib(check(model, randn(2, 1, 3, 1, 4), randn(3, 1, 2, 4)))


def test_comparisons_that_nan_could_break_use_our_own_kernels(check):
    model = each(
        *(torch.le, torch.ge, torch.eq, torch.ne, lambda a, b: a.clamp(-b.abs(), b.abs())),
    )
    kernels = check(model, randn(2, 1, 3, 1, 4), randn(3, 1, 2, 4))
    assert (kernels["eq"], kernels["le"]) == ({"ld_equal_f32"}, {"ld_less_equal_f32"})


def test_division_of_floats(check):
    model = each(
        torch.floor_divide, torch.fmod, torch.atan2, lambda a, b: a.div(b, rounding_mode="trunc")
    )
    assert check(model, 9 * randn(6, 5), randn(5))["floor_divide"] == {"ld_floor_div_f32"}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_as_in_pytorch(check, dtype):
    model = each(
        *(torch.add, torch.sub, torch.mul, torch.floor_divide, torch.remainder, torch.fmod),
        *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.lt, torch.eq),
        lambda a, b: (-a, a.abs(), ~a, a << 2, a >> 3, a.clamp(3, 9), torch.where(a > b, a, b)),
        lambda a, b: (a.float(), a.bool(), a.short(), a.amax(0), a.argmin(1), a.t().contiguous()),
        lambda a, b: (a.div(b, rounding_mode="trunc"), F.pad(a, (1, 2), value=100), a[:, 1::2]),
    )
    limits = torch.iinfo(dtype)
    a, b = randint(limits.min, limits.max, (4, 6), dtype=dtype), randint(1, 99, (6,), dtype=dtype)
    check(model, a, b * (-1 if dtype.is_signed else 1) ** torch.arange(6).to(dtype))


def test_reductions(check):
    model = each(
        lambda x: (x.sum((0, 2)), x.amax((1, 2)), x.amin((0, 2)), x.argmax(1), x.argmin(), x.max()),
        lambda x: (x.max(2), x.var(1), x.std(), x.norm(dim=1), x.logsumexp(0), x.prod(1)),
        lambda x: (
            x.cumsum(1),
            x.cumsum(2),
            (x > 1).any(1),
            (x > -1).all(),
            (x > 0).sum(),
            x.int(),
        ),
        lambda x: (x.topk(3, 1), x.topk(2, largest=False), x.sort(0), x.argsort(descending=True)),
    )
    assert check(model, randn(3, 5, 11))["sum"] >= {"ld_sum_f32", "ld_sum_i64"}


def test_norms_and_softmax(check):
    model = each(
        lambda x, w: (
            F.layer_norm(x, (11,), w, w),
            F.layer_norm(x, (5, 11)),
            F.rms_norm(x, (11,), w),
        ),
        lambda x, w: (
            F.group_norm(x, 5),
            F.instance_norm(x),
            F.normalize(x),
            F.layer_norm(w, (11,), w),
        ),
        lambda x, w: (x.softmax(-1), x.softmax(0), x.log_softmax(1)),
    )
    kernels = check(model, randn(3, 5, 11) + 50, randn(11))
    assert (kernels["rms_norm"], kernels["softmax"] & {"vec_softmax_f32_f32"}) == (
        {"ld_rms_norm_f32"},
        {"vec_softmax_f32_f32"},
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.int64, torch.bool])
def test_data_movement_runs_in_nnlib(check, dtype):
    model = each(
        lambda x: (x.permute(5, 3, 1, 4, 2, 0), x.permute(0, 1, 4, 5, 2, 3), x[1], x[1, 1, 2, 1:]),
        lambda x: (x[1:, 1:, ::2, 1:, 1:, ::3], x[..., 2], x[:, 1:, 1], x.flatten()[3::5]),
        lambda x: (torch.cat([x, x[:, :1]], 1), torch.stack([x[0, 0]] * 23, 2), x.roll(1, 2)),
        lambda x: (
            F.pad(x, (1, 2, 0, 1)),
            F.pad(x, (1, 0) * 5),
            F.pad(x[0], (0, 1, 2, 0), value=1),
        ),
        lambda x: (
            x[:, :1, :, :1, :, :1].expand(x.shape),
            x[0, 0].repeat(2, 1, 2, 1),
            x.chunk(2, 5),
        ),
    )
    assert in_nnlib(check(model, randint(-1, 2, (2, 3, 3, 3, 3, 4)).mul(rand(4) * 99).to(dtype)))


def test_indexing(check):
    model = each(
        lambda x, i: (
            x[i],
            x[:, i],
            x[i, i],
            x[-1 - i],
            F.embedding(i, x),
            x.index_select(1, i[0]),
        ),
        lambda x, i: (x.gather(1, i), x.index_copy(0, i[0], x[:3]), x.scatter(1, i, x), x.flip(0)),
        lambda x, i: (x.scatter(0, i[:1], 2.0), x.scatter_add(0, i, x), F.one_hot(i, 5), x.tril()),
        lambda x, i: (F.pad(x[None], (2, 1), "reflect"), F.pad(x[None], (2, 1), "replicate")),
    )
    kernels = check(model, randn(5, 6), torch.tensor([[4, 0, 2], [4, 1, 3]]))
    assert kernels["embedding"] == {"ld_take_i64"}


def test_matrix_products(check):
    model = each(
        lambda a, b: (
            a @ b,
            a @ b[0, 0],
            a[0, 0] @ b,
            a[:, :1] @ b[:1],
            a @ a.mT,
            a @ b[0, 0, :, 0],
        ),
        lambda a, b: (F.linear(a, a[0, 0], a[0, 0, :, 0]), torch.einsum("bhij,bhjk->bik", a, b)),
    )
    assert in_nnlib(check(model, randn(2, 3, 4, 5), randn(2, 3, 5, 7)))


def test_attention(check):
    def model(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, mask, enable_gqa=True), attend(k, k, v, is_causal=True)

    mask = torch.ones(5, 6, dtype=torch.bool).tril(-1)
    check(model, randn(2, 4, 5, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8), mask)


def test_resizing(check):
    model = each(
        lambda x: [F.interpolate(x, (7, 11), mode=mode) for mode in ("nearest", "bilinear")],
        lambda x: (F.pixel_shuffle(x, 2), F.unfold(x, 2), F.adaptive_avg_pool2d(x, (3, 2))),
    )
    check(model, randn(2, 4, 5, 6))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 7, 2, bidirectional=True), nn.GRU(14, 3)
        self.rnn = nn.RNN(3, 3, nonlinearity="relu")

    def forward(self, x):
        y, state = self.lstm(x)
        return self.rnn(self.gru(y)[0]), state


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.usefixtures("cc")
def test_recurrent_layers_are_loops(tmp_path):
    testing.check(Recurrent(), randn(50, 3, 5), target="hifi4").save(tmp_path / "out")
    source = (tmp_path / "out/model.c").read_text()
    assert source.count("for (int step = 0; step < 50; step++)") == 6
    assert source.count("CALL(") < 200


@pytest.mark.parametrize("seed", range(12))
def test_random_models(check, seed):
    model, inputs = testing.random_model(seed, steps=30)
    check(model, *inputs, then=[inputs, inputs])
