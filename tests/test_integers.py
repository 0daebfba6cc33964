"""Integers are exact on every target, however large, and wrap around as PyTorch's do."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.ir import ops
from lowerdeck.testing import as_module, check
from lowerdeck_tosa import api
from tests.ethosu_reference import beside_reference_model

U55, U85 = "ethos-u55-128", "ethos-u85-256"
TARGETS = ["xnnpack", "tosa", U55, U85, "litert", "tflite-micro"]
SHAPE = (6, 8)
DIVISORS = torch.tensor([3, 1021, 65537, 10**9 + 7, 2**31 - 1, -5, 16, -64])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def numbers(bits, dtype=torch.int64):
    """Return integers of every magnitude, with the limits of 16 bits, 32 bits and float32."""
    most = 2 ** (bits - 1)
    edges = [sign * 2**power for power in (0, 15, 16, 28, 31, 32) for sign in (1, -1)]
    edges += [0, most - 1, -most, 2**16 - 1, 2**24 + 1, 2**31 - 1, 2**32 + 3, 2**53 + 1]
    edges = torch.tensor([x for x in edges if -most <= x < most])
    count = SHAPE[0] * SHAPE[1]
    drawn = torch.randint(-most, most - 1, (count,)) >> torch.randint(-bits, bits, (count,)).relu()
    return torch.cat([edges, drawn])[torch.randperm(count)].reshape(SHAPE).to(dtype)


def check_exact(function, target, dtype=torch.int64, fallbacks=None, **options):
    """Check a function of two integer tensors exactly. For TOSA they stay within int32."""
    bits = 32 if target == "tosa" else 8 * dtype.itemsize
    first, *others = [(numbers(bits, dtype), numbers(bits, dtype)) for _ in range(3)]
    with beside_reference_model() if "ethos" in target else contextlib.nullcontext():
        return check(function, *first, then=others, target=target, fallbacks=fallbacks, **options)


def digest(*results):
    """Hash each result to a number that depends on all its bits and fits a TOSA int32 output."""
    return [x % 1_000_003 for x in results]


def not_zero(x):
    return torch.where((x == 0) | (x == -1), 7, x)


def sums_and_products(x, y):
    reduced = x.sum(1), x.sum(0, dtype=x.dtype), x.cumsum(1, dtype=x.dtype), x[:, :3].prod(1)
    return digest(x + y, x - y, -x, x.abs(), x * y * x, x**3, 2 ** (y % 70), *reduced)


def quotients(x, y):
    y = not_zero(y)
    whole = x // y, x.div(y, rounding_mode="trunc"), (x * y) // DIVISORS
    return *digest(*whole), x % y, x.fmod(y), x // 16, x % 7, (x * 92_821 + y) % DIVISORS


def comparisons(x, y):
    total = x + y
    extremes = total.amax(1), total.amin(0), total.maximum(x), total.clamp(min=0)
    tests = total > 0, total < x, total <= y, total == x, x == 2**24 + 1, total.bool()
    return *digest(*extremes), *tests, total.argmax(1), total.argmin(0), total.clamp(3, 90)


def large_constants(x, y):
    x = x.long()
    mixed = x * 6364136223846793005 + 1442695040888963407
    filled = F.pad(x, (1, 1), value=2**53 + 1), x.masked_fill(y > 0, 2**62 + 1)
    narrowed = (x * 3).int(), (x + y).to(torch.int8)
    return *digest(*filled, x.clamp(max=2**40), (x * 2654435761) % 2**32), mixed // 2**40, *narrowed


@pytest.mark.parametrize(
    "target", ["xnnpack", "tosa", U85, "litert", pytest.param(U55, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("function", [sums_and_products, quotients, comparisons, large_constants])
def test_int64(function, target):
    check_exact(function, target)


@pytest.mark.parametrize("target", TARGETS)
def test_int32_wraps_around(target):
    def function(x, y):
        sums = x.sum(1, dtype=x.dtype), x.cumsum(0, dtype=x.dtype)
        return x + y, x - y, -x, x.abs(), x * y, x**3, x // 4, x.fmod(not_zero(y)), *sums

    check_exact(function, target, torch.int32)


@pytest.mark.parametrize("target", [U55, U85])
def test_an_npu_moves_adds_and_compares_all_64_bits(target):
    def function(x, y):
        moved = x.T, torch.cat([x, y])[1:, ::2]
        return *moved, x + y, -x, x.abs(), torch.where(x < y, x, y), x == y, x.max(1), x.bool()

    assert not check_exact(function, target, fallbacks=()).report.kernel_calls


def test_under_strict_an_npu_multiplies_and_divides_too():
    check_exact(lambda x, y: (x * y, x % 101, x.sum(1)), U55, fallbacks=(), strict=True)


@pytest.mark.parametrize("target", ["xnnpack", "tosa", "litert"])
def test_casts_between_floats_and_large_integers(target):
    def function(x, y):
        return (x + y).float(), *digest(((x % 10_007 - 5000).float() * 2.0**40).long())

    check_exact(function, target)


@pytest.mark.parametrize("target", ["tosa", U55])
def test_quantized_floats_of_large_integers(target):
    def function(x):
        return (x * 1_000_003).float(), (x.float() * 1e6).long() // 2**20 + 0.0

    check(function, torch.randint(50_000, (40,)), target=target, quantize="int8", fallbacks=None)


def test_a_sum_of_more_terms_than_one_limb_holds():
    x = torch.randint(2**30, 2**31, (2, 20_000))
    check(lambda x: digest(x.sum(1), x.sum()), x, target="tosa")


class HashedPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(101, 8)

    def forward(self, ids):
        return self.table((ids[:, :-1] * 92_821 + ids[:, 1:]) % 101)


@pytest.mark.parametrize("target", ["tosa", U55, U85])
def test_hashed_token_pairs(target):
    ids = torch.randint(50_000, (1, 13))
    check(HashedPairs(), ids, target=target, quantize="int8", fallbacks=None)


class Clock(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("samples", torch.tensor([start]))

    def forward(self, x):
        return x + self.samples.add_(16_000) % 48_000


@pytest.mark.parametrize("target", ["tosa", U55])
@pytest.mark.parametrize("start", [0, 2**31 - 40_000, 2**40])
def test_a_counter_passes_int32(target, start):
    x = torch.arange(4, dtype=torch.int16)
    check(Clock(start), x, then=[(x,)] * 5, target=target, fallbacks=None)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 2, dtype=torch.int8))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x, step):
        self.rows.index_copy_(0, self.position + torch.arange(2), x)
        self.position += 2
        return self.rows[step // 2 - 1], torch.arange(8) <= step + 1


def test_positions_need_no_check_and_no_kernel(tmp_path):
    inputs = torch.ones(2, 2, dtype=torch.int8), torch.tensor([3])
    assert not check(Cache(), *inputs, then=[inputs] * 2, target=U85).report.kernel_calls
    check(Cache(), *inputs, then=[inputs] * 2, target="tosa").save(tmp_path / "model.tosa")
    contents = api.read((tmp_path / "model.tosa").read_bytes())
    assert not contents.checks
    assert contents.inputs[-1].type.shape == ()


@pytest.mark.parametrize("target", [U55, U85])
def test_an_index_is_not_truncated_to_32_bits(target):
    table = torch.arange(8, dtype=torch.int8)
    program = check(lambda i: table[i[1:]], torch.tensor([0, -3]), target=target, fallbacks=None)
    with pytest.raises(ld.LowerdeckError, match="index"):
        program.run(torch.tensor([0, 2**32 + 3]))


def test_a_tosa_file_reports_a_result_that_does_not_fit(cli):
    x = torch.tensor([1, 2])
    program = ld.compile(as_module(lambda x: x * 5), (x,), "tosa")
    program.save("model.tosa")
    assert program.report.to_dict()["file_ends"][-1]["name"] == "checks"
    assert "A result does not fit in int32" in cli("inspect", "model.tosa").output
    with pytest.raises(ops.CheckFailedError, match="A result does not fit in int32"):
        program.run(x * 2**29)
    assert torch.equal(program.run(-x), -5 * x)


def test_tosa_checks_that_the_dividend_of_a_computed_divisor_fits_int32():
    program = check(lambda x, y: x * x % y, torch.tensor([7]), torch.tensor([5]), target="tosa")
    with pytest.raises(
        ops.CheckFailedError, match="An operand of `remainder` does not fit in int32"
    ):
        program.run(torch.tensor([2**20]), torch.tensor([5]))


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - y[:1],
    lambda x, y: x * y[:, :1],
    lambda x, y: x * 92_821 + 7,
    lambda x, y: x % 1021 - y,
    lambda x, y: x // -3,
    lambda x, y: x.abs().minimum(y),
    lambda x, y: x.clamp(-(2**20), 2**20) * y,
    lambda x, y: torch.where(x < y, x, 5),
    lambda x, y: torch.where((x > 0).all(), y, x.flip(0)),
    lambda x, y: x.amax(0, keepdim=True) - y,
    lambda x, y: x.sum(1, keepdim=True) + y,
    lambda x, y: x.cumsum(1),
    lambda x, y: torch.cat([x[2:], y[:2]]).T.reshape(SHAPE),
    lambda x, y: (x.int() + y.int()).long(),
    lambda x, y: x.gather(1, y % 8),
    lambda x, y: x.to(torch.int16).long() * (y != 0),
]


@pytest.mark.parametrize("target", ["tosa", U55, U85])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 25))]
)
def test_random_programs(seed, target):
    pick = random.Random(seed)
    steps = [(pick.choice(STEPS), pick.randrange(n), pick.randrange(n)) for n in range(2, 9)]

    def function(*values):
        for step, first, second in steps:
            values = (*values, step(values[first], values[second]))
        return digest(*values[2:]) if target == "tosa" else values[2:]

    check_exact(function, target)
