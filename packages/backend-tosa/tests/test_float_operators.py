"""Everyday operators in float, and on the model's own integers and booleans."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

SPECIAL = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    -2.5,
    3.0,
    -7.25,
    math.inf,
    -math.inf,
    math.nan,
]

FUNCTIONS = {
    "abs": (torch.abs, "ABS"),
    "neg": (torch.neg, "NEGATE"),
    "exp": (torch.exp, "EXP"),
    "log": (torch.log, "LOG"),
    "sqrt": (torch.sqrt, "RSQRT"),
    "rsqrt": (torch.rsqrt, "RSQRT"),
    "reciprocal": (torch.reciprocal, "RECIPROCAL"),
    "sin": (torch.sin, "SIN"),
    "cos": (torch.cos, "COS"),
    "tanh": (torch.tanh, "TANH"),
    "sigmoid": (torch.sigmoid, "SIGMOID"),
    "erf": (torch.erf, "ERF"),
    "floor": (torch.floor, "FLOOR"),
    "ceil": (torch.ceil, "CEIL"),
    "round": (torch.round, "FLOOR"),
    "trunc": (torch.trunc, "CEIL"),
    "sign": (torch.sign, "GREATER"),
    "relu": (F.relu, "CLAMP"),
    "relu6": (F.relu6, "CLAMP"),
    "hardswish": (F.hardswish, "CLAMP"),
    "hardsigmoid": (F.hardsigmoid, "CLAMP"),
    "leaky_relu": (F.leaky_relu, "CLAMP"),
    "elu": (F.elu, "EXP"),
    "selu": (F.selu, "EXP"),
    "silu": (F.silu, "SIGMOID"),
    "softplus": (F.softplus, "LOG"),
    "mish": (F.mish, "TANH"),
    "cube": (lambda x: x**3, "MUL"),
    "expm1": (torch.expm1, "EXP"),
    "log1p": (torch.log1p, "LOG"),
    "tan": (torch.tan, "SIN"),
    "isnan": (torch.isnan, "EQUAL"),
    "isinf": (torch.isinf, "EQUAL"),
    "to_bool": (lambda x: x.bool(), "EQUAL"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(check, name):
    function, operator = FUNCTIONS[name]
    special = torch.tensor(SPECIAL)
    assert operator in check(function, randn(len(SPECIAL)) * 3, then=[(special,)])


@pytest.mark.parametrize(("approximate", "operator"), [("none", "ERF"), ("tanh", "SIGMOID")])
def test_gelu(check, approximate, operator):
    assert operator in check(nn.GELU(approximate), randn(3, 20) * 3)


def test_tiny_values_keep_their_digits(check):
    then = [(-torch.rand(20) * size,) for size in (1e-3, 0.03, 0.1)]
    check(lambda x: (F.elu(x), x.expm1(), x.log1p()), -torch.rand(20) * 1e-6, then=then)


BINARY = {
    "add": (torch.add, "ADD"),
    "sub": (torch.sub, "SUB"),
    "mul": (torch.mul, "MUL"),
    "div": (torch.div, "RECIPROCAL"),
    "pow": (torch.pow, "EXP"),
    "maximum": (torch.max, "MAXIMUM"),
    "minimum": (torch.min, "MINIMUM"),
    "eq": (torch.eq, "EQUAL"),
    "ne": (torch.ne, "LOGICAL_NOT"),
    "lt": (torch.lt, "GREATER"),
    "ge": (torch.ge, "GREATER_EQUAL"),
    "where": (lambda x, y: torch.where(x > 0, x, y), "SELECT"),
}


@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_special_values(check, name):
    function, operator = BINARY[name]
    special = torch.tensor(SPECIAL)
    assert operator in check(function, special[:, None].clone(), special)


@pytest.mark.parametrize("divisor", [41, 3, 0.25])
def test_floor_division_at_exact_multiples(check, divisor):
    multiples = torch.arange(-60.0, 60.0) * divisor
    x = torch.cat([multiples, randn(50) * 100])
    check(lambda x: ((x // divisor).long(), x % divisor), x)


INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(check, dtype):
    def model(x, y):
        return (
            *(x + y, x - y, x * y, x // y, x % y, -x, x.abs(), x**2, x**3, x.clamp(3, 50)),
            *(x.maximum(y), x < y, x == y, torch.where(x > 9, x, y), x.sum(1), x.cumsum(1)),
            *(x.amax(1), x.amin(0), x.argmax(1), x.argmin(0), F.pad(x, (1, 1), value=100)),
        )

    x, y = torch.randint(-128, 128, (4, 9)), torch.randint(1, 9, (9,)) * (-1) ** torch.arange(9)
    assert "INTDIV" in check(model, x.to(dtype), y.to(dtype))


ALL_TYPES = [torch.bool, *INTEGERS, torch.float16, torch.float32]


@pytest.mark.parametrize("source", ALL_TYPES, ids=str)
def test_casts(check, source):
    numbers = torch.tensor([0, 0.5, 1.5, 2.7, 100.9, 127, -0.7, -1.5, -100.2])
    x = numbers.to(source) if source.is_floating_point else (numbers * 3).long().to(source)
    # A negative float has no defined uint8.
    check(lambda x: [x[: 6 if to == torch.uint8 else 9].to(to) for to in ALL_TYPES], x)


def test_logic(check):
    def model(p, q):
        return p & q, p | q, p ^ q, ~p, p == q, p.any(1), p.all(0), p.sum(), p[q[0].long()], p.T

    operators = check(model, randn(3, 5) > 0, randn(3, 5) > 0)
    assert {"LOGICAL_AND", "LOGICAL_XOR", "REDUCE_ANY", "REDUCE_ALL"} <= set(operators)


def with_finite_input(resize):
    """Put bounded layers before a resize, since RESIZE is used only on provably finite input."""
    return nn.Sequential(nn.ReLU6(), nn.Conv2d(2, 2, 1), resize)


LAYERS = {
    "conv": (lambda: nn.Conv2d(3, 5, 3, padding=1), (2, 3, 7, 8), "CONV2D"),
    "conv_uneven": (lambda: nn.Conv2d(3, 5, (3, 2), 3, (2, 0), 2), (1, 3, 12, 11), "CONV2D"),
    "conv_all_padding": (lambda: nn.Conv2d(2, 2, 1, 9, 2), (1, 2, 3, 3), "PAD"),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, 2, groups=3), (1, 3, 8, 8), "DEPTHWISE_CONV2D"),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (1, 4, 6, 6), "CONCAT"),
    "conv1d": (lambda: nn.Conv1d(3, 4, 5, 2, 2), (2, 3, 16), "CONV2D"),
    "conv3d": (lambda: nn.Conv3d(2, 3, 3, 2, 1), (1, 2, 5, 6, 7), "CONV2D"),
    "reflect": (
        lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
        (1, 2, 5, 5),
        "CONV2D",
    ),
    "transposed": (lambda: nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), (1, 3, 5, 4), "TRANSPOSE_CONV2D"),
    "transposed1d": (lambda: nn.ConvTranspose1d(3, 4, 4, 2), (2, 3, 5), "TRANSPOSE_CONV2D"),
    "transposed_grouped": (
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2, dilation=2),
        (1, 4, 4, 4),
        "CONV2D",
    ),
    "linear": (lambda: nn.Linear(7, 5), (2, 3, 7), "CONV2D"),
    "linear_vector": (lambda: nn.Linear(7, 5, bias=False), (7,), "CONV2D"),
    "max_pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (1, 2, 8, 9), "MAX_POOL2D"),
    "max_pool_dilated": (lambda: nn.MaxPool2d(2, 2, 1, 2), (1, 2, 8, 9), "MAXIMUM"),
    "max_pool1d": (lambda: nn.MaxPool1d(2), (1, 2, 9), "MAX_POOL2D"),
    "avg_pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), (1, 2, 8, 10), "AVG_POOL2D"),
    "avg_pool_uncounted": (
        lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        (1, 2, 8, 7),
        "AVG_POOL2D",
    ),
    "adaptive_pool": (lambda: nn.AdaptiveAvgPool2d((3, 2)), (1, 2, 7, 5), "GATHER"),
    "nearest": (lambda: nn.Upsample(scale_factor=2), (1, 2, 3, 4), "TILE"),
    "bilinear": (
        lambda: with_finite_input(nn.Upsample((7, 3), mode="bilinear")),
        (1, 2, 3, 5),
        "RESIZE",
    ),
    "bilinear_corners": (
        lambda: with_finite_input(nn.UpsamplingBilinear2d((7, 1))),
        (1, 2, 3, 5),
        "RESIZE",
    ),
    "bilinear_steep": (lambda: nn.Upsample((2, 5), mode="bilinear"), (1, 2, 70, 3), "GATHER"),
    "bicubic": (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), (1, 2, 4, 4), "GATHER"),
    "pixel_shuffle": (lambda: nn.PixelShuffle(2), (1, 8, 3, 3), "TRANSPOSE"),
    "prelu": (lambda: nn.PReLU(3), (2, 3, 4), "CLAMP"),
    "glu": (nn.GLU, (3, 8), "SIGMOID"),
    "softmax": (lambda: nn.Softmax(1), (2, 9, 4), "EXP"),
    "log_softmax": (lambda: nn.LogSoftmax(-1), (2, 9), "LOG"),
    "layer_norm": (lambda: nn.LayerNorm((4, 6)), (2, 4, 6), "RSQRT"),
    "rms_norm": (lambda: nn.RMSNorm(6), (2, 4, 6), "RSQRT"),
    "group_norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3, 3), "RSQRT"),
    "instance_norm": (lambda: nn.InstanceNorm2d(4), (2, 4, 3, 3), "RSQRT"),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (3, 2, 4), "TANH"),
    "gru": (lambda: nn.GRU(4, 5, batch_first=True), (2, 3, 4), "TANH"),
    "rnn": (lambda: nn.RNN(4, 5), (3, 2, 4), "TANH"),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8), "MATMUL"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(check, name):
    build, shape, operator = LAYERS[name]
    assert operator in check(build(), randn(shape))


def test_float16(check):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 8), nn.LayerNorm(8), nn.GELU(), nn.Softmax(-1)),
    )
    check(model.half(), randn(2, 3, 6, 6).half(), tolerance=1e-2)


def test_weights_computed_at_run_time(check):
    def model(x, dense, depthwise, bias, matrix):
        return F.conv2d(x, dense, bias), F.conv2d(x, depthwise, groups=2), F.linear(x, matrix, bias)

    inputs = randn(1, 2, 5, 5), randn(4, 2, 3, 3), randn(4, 1, 2, 3), randn(4), randn(4, 5)
    assert {"CONV2D", "DEPTHWISE_CONV2D", "MATMUL"} <= set(check(model, *inputs))


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 4), (4, 5)), ((4,), (4,)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2))],
)
def test_matmul(check, left, right):
    assert check(torch.matmul, randn(left), randn(right))["MATMUL"] == 1


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention(check, mask):
    def model(q, k, v, visible):
        masks = {"boolean": visible, "additive": torch.where(visible, 0.5, -math.inf)}
        return F.scaled_dot_product_attention(
            q, k, v, masks.get(mask), is_causal=mask == "causal", enable_gqa=True
        )

    visible = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    inputs = randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), visible
    assert check(model, *inputs)["MATMUL"] == 2


MOVEMENT = {
    "slice": (lambda x, i: x[1:, ::2, 1::3], "SLICE"),
    "pad": (lambda x, i: F.pad(x, (1, 2, 0, 1), value=-math.inf), "PAD"),
    "many_parts": (lambda x, i: torch.cat([x + part for part in range(70)], 1), "CONCAT"),
    "repeat": (lambda x, i: x.repeat(2, 1, 2), "TILE"),
    "flip": (lambda x, i: x.flip(1, 2), "GATHER"),
    "roll": (lambda x, i: x.roll(2, 2), "SLICE"),
    "tril": (lambda x, i: x.tril(), "SELECT"),
    "embedding": (lambda x, i: F.embedding(i, x[0]), "GATHER"),
    "index": (lambda x, i: x[:, i - 3], "GATHER"),
    "gather": (lambda x, i: x.gather(1, i.reshape(1, 2, 2)), "GATHER"),
    "index_copy": (lambda x, i: x.index_copy(2, i[0], x[..., :2] * 2), "SCATTER"),
    "one_hot": (lambda x, i: F.one_hot(i, 5), "EQUAL"),
    "cumsum": (lambda x, i: x.cumsum(2), "PAD"),
    "statistics": (lambda x, i: (x.mean((0, 2)), x.var(1), x.norm(), x.logsumexp(1)), "REDUCE_SUM"),
    "einsum": (lambda x, i: torch.einsum("abc,adc->bd", x, x), "MATMUL"),
    "unfold": (lambda x, i: F.unfold(x[None], 2), "CONCAT"),
    "rank_seven": (
        lambda x, i: x.reshape(3, 2, 2, 1, 1, 2, 3).transpose(1, 5).flatten(),
        "TRANSPOSE",
    ),
}


@pytest.mark.parametrize("name", MOVEMENT)
def test_movement(check, name):
    function, operator = MOVEMENT[name]
    assert operator in check(function, randn(3, 4, 6), torch.tensor([[3, 0], [1, 1]]))
