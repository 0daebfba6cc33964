"""Within one operator, float16 and bfloat16 are computed in float32 and rounded once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check

on_narrow_floats = pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("xnnpack", torch.float16),
        ("xnnpack", torch.bfloat16),
        ("tosa", torch.float16),
        ("litert", torch.float16),
    ],
    ids=str,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check_rounded_once(model, x, target):
    """Check to a tenth of a unit in the last place. Rounding each step would cost a whole unit."""
    check(model, x, target=target, fallbacks=None, tolerance=torch.finfo(x.dtype).eps / 10)


@on_narrow_floats
def test_norms_of_values_whose_squares_overflow(target, dtype):
    def model(x):
        norms = F.group_norm(x, 2), F.layer_norm(x, [14]), F.rms_norm(x, [14], eps=1e-6)
        return *norms, F.normalize(x, dim=1), x.abs().mean((2, 3)), x.std(-1)

    check_rounded_once(model, (torch.randn(2, 4, 14, 14) * 800).to(dtype), target)


@on_narrow_floats
def test_long_sums_do_not_stall(target, dtype):
    def model(x):
        rows = x.flatten(2)
        pools = F.avg_pool2d(x, 28), F.adaptive_avg_pool2d(x, (3, 5))
        return (
            *pools,
            x.sum(),
            rows.cumsum(2),
            rows.softmax(2),
            rows @ rows.mT,
            x[0, 0, 0] @ x[0, 1, 0],
        )

    check_rounded_once(model, torch.rand(1, 3, 56, 56).to(dtype), target)


@on_narrow_floats
def test_counts_and_scalars_beyond_the_range_of_float16(target, dtype):
    def model(x):
        return x.var(), x.mean(), x / 1e5, x * 1e-8, x + 0.1

    check_rounded_once(model, (torch.rand(70_000) * 800).to(dtype), target)


@on_narrow_floats
def test_activations_of_several_steps(target, dtype):
    norm = nn.BatchNorm1d(4).eval().to(dtype)
    norm.running_mean += 3

    def model(x):
        gelus = F.gelu(x), F.gelu(x, approximate="tanh")
        return *gelus, F.silu(x), F.hardsigmoid(x), F.softplus(x), x.expm1(), x.atan(), norm(x)

    check_rounded_once(model, (torch.randn(2, 4, 300) + 1).to(dtype), target)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_network_that_ends_in_a_large_pool(dtype):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.AvgPool2d(28), nn.Flatten()).to(dtype)
    check_rounded_once(model, torch.rand(1, 3, 30, 30).to(dtype), "xnnpack")


def test_a_scatter_accumulates_in_float32():
    def model(x, places):
        zeros = torch.zeros(3, 16, dtype=x.dtype)
        return zeros.scatter_add(0, places[:, None].expand_as(x), x), zeros.index_add(0, places, x)

    x, places = torch.rand(3000, 16).bfloat16(), torch.randint(3, (3000,))
    program = ld.compile(as_module(model), (x, places), "xnnpack")
    expected = [total.bfloat16() for total in model(x.float(), places)]
    assert_close(program.run(x, places), expected)


def test_operators_that_round_at_most_once_stay_in_float16(tmp_path):
    table, layer = nn.Embedding(5, 4).half(), nn.Linear(4, 4).half()

    def model(ids):
        x = layer(table(ids))
        return torch.cat([x * x + 1, x * 0.5]).relu().amax(0)

    ld.compile(as_module(model), (torch.tensor([1, 3]),), "tosa", dump_to=tmp_path)
    (dump,) = tmp_path.glob("*-import.txt")
    assert "float32" not in dump.read_text()
