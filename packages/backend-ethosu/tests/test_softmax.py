"""Softmax, and other readers of a 16-bit table: their results, cycles and flash."""

import pytest
import torch

import lowerdeck as ld
from lowerdeck.testing import as_module

TABLE_BYTES = 2048


def estimate_of(program):
    return program.report.to_dict()["estimate"]


def softmax(x):
    return x.softmax(-1)


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
def test_softmax_of_one_row_takes_one_table(check, npu, scheme):
    estimate = estimate_of(check(softmax, torch.randn(1, 12) * 3, target=npu, quantize=scheme))
    assert estimate["npu_cycles"] <= 7000
    assert estimate["flash_bytes"] < 3 * TABLE_BYTES


@pytest.mark.parametrize(("scheme", "steps"), [("int8", 0.52), ("int16x8", 4)])
@pytest.mark.parametrize("shape", [(8, 2), (5, 3000), (2, 20, 3), (2, 17, 70)], ids=str)
def test_softmax_misses_by_little_more_than_its_rounding(target, shape, scheme, steps):
    """The logits are on the input's grid. Their rows go from flat to a single peak."""
    spread = torch.linspace(0, 1, shape[-2])[:, None] ** 2
    x = (torch.randint(-127, 128, shape) * spread).round()
    x[..., -1, :] = -127
    x[..., -1, 0] = 127
    x[..., -1, 1] = -128 if scheme == "int8" else -127
    x *= 0.1
    quantize = ld.Quantize(scheme, [(x,)], ranges="minmax")
    program = ld.compile(as_module(softmax), (x,), target, quantize=quantize, strict=True)
    step = 1 / 255 if scheme == "int8" else 1 / 32767
    assert (program.run(x) - softmax(x)).abs().max() <= steps * step
    assert estimate_of(program)["flash_bytes"] < 4 * TABLE_BYTES


@pytest.mark.parametrize(
    "reader",
    [lambda y, x: y * x + x, lambda y, x: (y * x.flip(0), y.sum(1)), lambda y, x: x / (y + 2)],
    ids=["product", "product_and_sum", "quotient"],
)
def test_a_16_bit_table_is_stored_once_whatever_reads_it(check, reader):
    def model(x, other):
        return reader(x.tanh(), other)

    inputs = torch.randn(2, 4), torch.randn(2, 4)
    program = check(model, *inputs, target="ethos-u55-128", quantize="int16x8")
    assert estimate_of(program)["flash_bytes"] < 3 * TABLE_BYTES
