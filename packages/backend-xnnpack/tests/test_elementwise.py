"""Elementwise operators run in the delegate and match PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

from lowerdeck.pte import describe

UNARY = {
    "abs": torch.abs,
    "ceil": torch.ceil,
    "cos": torch.cos,
    "exp": torch.exp,
    "floor": torch.floor,
    "neg": torch.neg,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
    "square": torch.square,
    "trunc": torch.trunc,
    "reciprocal": torch.reciprocal,
    "relu": F.relu,
    "relu6": F.relu6,
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 2.0),
    "clamp_high": lambda x: x.clamp(max=0.3),
    "clamp_to_one_value": lambda x: (x + 1).clamp(2.0, 1.0),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu": lambda x: F.elu(x, 0.7),
    "elu_negative_alpha": lambda x: F.elu(x, -0.7),
    "selu": F.selu,
    "celu": lambda x: F.celu(x, 1.5),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "glu": lambda x: F.glu(x, 1),
    "cube": lambda x: x**3,
    "inverse_square": lambda x: x**-2,
    "power_of_two": lambda x: 2.0**x,
    "reversed_sub": lambda x: 1 - x,
}
ON_POSITIVES = {
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "rsqrt_after_epsilon": lambda x: torch.rsqrt(x * x + 1e-6),
    "fractional_power": lambda x: x**0.3,
}
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum]


def test_tanh_runs_in_the_delegate(check, tmp_path):
    check(torch.tanh, randn(3, 17)).save(tmp_path / "tanh.pte")
    details = describe(tmp_path / "tanh.pte").details
    assert (details["delegate_calls"], details["kernel_calls"]) == ({"XnnpackBackend": 1}, {})


@pytest.mark.parametrize("name", UNARY)
def test_unary(check, name):
    check(UNARY[name], randn(2, 6, 11) * 4)


@pytest.mark.parametrize("name", ON_POSITIVES)
def test_unary_on_positives(check, name):
    check(ON_POSITIVES[name], rand(2, 6, 11) * 4 + 0.01)


def test_softplus_keeps_its_tiny_results(check):
    check(lambda x: F.softplus(x).log(), torch.linspace(-40, 30, 500))


@pytest.mark.parametrize("function", BINARY, ids=lambda function: function.__name__)
def test_binary_broadcasts_both_sides_to_rank_six(check, function):
    def model(a, b, row, scalar):
        return function(a, b), function(row, a), function(a, scalar), function(scalar, b)

    check(model, randn(2, 1, 3, 1, 4, 5), randn(1, 2, 3, 2, 1, 5), randn(5), randn(()))


def test_alpha_scales_the_second_operand(check):
    check(lambda a, b: (a.add(b, alpha=2), a.sub(b, alpha=-0.5)), randn(4), randn(4))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("slopes", [1, 3])
def test_prelu(check, shape, slopes):
    layer = nn.PReLU(slopes)
    nn.init.normal_(layer.weight)
    check(layer, randn(shape))


def test_int32_add_multiply_transpose_and_convert(check):
    a, b = torch.randint(-30000, 30000, (2, 3, 4), dtype=torch.int32)
    check(lambda a, b: ((a * b + a).t(), a * a, a.float()), a, b)


def test_int32_clamp_is_not_fused_as_a_float_one(check):
    a, b = torch.randint(-30000, 30000, (2, 3, 4), dtype=torch.int32)
    check(lambda a, b: (a + b).clamp(-5, 5), a, b, fallbacks=["clamp"])


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_masked_fill_before_softmax_stays_in_the_delegate(check, fill):
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    check(lambda scores: scores.masked_fill(later, fill).softmax(-1), randn(2, 3, 5, 5))


def test_masked_fill_with_a_plain_number_clears_nan(check):
    x = torch.tensor([[1.0, torch.nan], [torch.nan, 2.0]])
    check(lambda x: x.masked_fill(x != x, 0.0), x, fallbacks=["ne", "masked_fill"])
