"""Assertions and `torch.cond` in the emitted file of each target, in float and quantized."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import lowerdeck as ld
from lowerdeck.testing import assert_close, check

pytestmark = pytest.mark.usefixtures("_seeded_without_gradients")

# A target, its scheme, and the type of the file's inputs and outputs.
FLOWS = [
    ("xnnpack", "int8", None),
    ("tosa", None, None),
    ("tosa", "int8", None),
    ("tosa", "int8", "float"),
    ("ethos-u55-128", "int8", None),
    ("litert", None, None),
    ("tflite-micro", "int8", None),
    *(
        pytest.param(*flow, marks=pytest.mark.long)
        for flow in [
            ("xnnpack", None, None),
            ("xnnpack", "int8", "int8"),
            ("xnnpack", "dynamic-int8", None),
            ("tosa", "int16x8", None),
            ("litert", "int8", None),
            ("tflite-micro", "int8", "int8"),
            ("hifi4", None, None),
            ("hifi4", "int8", None),
            ("hifi5", "int8", "int8"),
            ("ethos-u85-256", "int8", None),
            ("ethos-u55-128", "int8", "int8"),
        ]
    ),
]


@pytest.fixture
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, batches, target, scheme, io):
    quantize = ld.Quantize(scheme, batches, io=io) if scheme else None
    return ld.compile(model.eval(), batches[0], target, quantize=quantize)


class Checked(nn.Module):
    """A model whose assertions hold exactly in float, and only nearly after quantization."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        torch._assert((x > 0).all(), "negative reading")
        torch._assert_async(~(x.abs().max() > 1), "loud reading")
        torch._assert_async(x.isfinite().all(), "no number")
        scores = self.head(x)
        shares = (scores * 8).softmax(-1)
        torch._assert_async(((shares.sum(-1) - 1).abs() < 1e-4).all(), "shares do not add up")
        torch._assert_async((shares != 0).all(), "a share vanished")
        torch._assert_async((scores + x >= scores).all(), "a sum fell")
        return scores


@pytest.mark.parametrize(("target", "scheme", "io"), FLOWS)
def test_assertions_fail_on_bad_inputs_and_not_from_rounding(target, scheme, io):
    model, batches = Checked(), [(torch.rand(4, 8),) for _ in range(8)]
    program = compiled(model, batches, target, scheme, io)
    at_the_limits = torch.rand(4, 8)
    at_the_limits[0, :2] = tensor([1e-6, 1.0])
    for x in (at_the_limits, torch.rand(4, 8), torch.rand(4, 8)):
        assert_close(program.run(x), model(x), 0.04 if scheme else 1e-4)
    for number, message in ((-0.2, "negative reading"), (1.3, "loud reading")):
        x = torch.rand(4, 8)
        x[2, 3] = number
        with pytest.raises(ld.LowerdeckError, match=message):
            program.run(x)


def test_a_calibration_batch_that_breaks_an_assertion_is_named():
    batches = [(torch.rand(4, 8),), (-torch.rand(4, 8),)]
    with pytest.raises(ld.LowerdeckError, match=r"batch 2 .*negative reading\. At test_branches"):
        compiled(Checked(), batches, "xnnpack", "int8", None)


class Guarded(nn.Module):
    """A model whose first branch would fail, overflow or give NaN if it ran when not taken."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.register_buffer("count", torch.zeros(8))
        self.register_buffer("cache", torch.zeros(10, 8))

    def known(self, x, i):
        torch._assert_async((x > 0).all(), "negative reading")
        self.count.add_(1)
        self.cache.index_copy_(0, i, x)
        features = self.head(x.log() + (-3 * x).exp()) + self.table(i)
        return features + F.one_hot(i, 10)[:, :8], 100 // i + (i * 1000003) % 7

    def unknown(self, x, i):
        return x * 0.25, torch.ones_like(i)

    def forward(self, x, i):
        is_known = ((i > 0) & (i < 10)).all()
        if torch.compiler.is_exporting():
            y, code = torch.cond(is_known, self.known, self.unknown, (x, i))
        else:
            y, code = (self.known if is_known else self.unknown)(x, i)
        return y + self.count * 0.25 + self.cache.mean(0), code


@pytest.mark.parametrize(("target", "scheme", "io"), FLOWS)
def test_the_branch_not_taken_has_no_effect(target, scheme, io):
    def call(*indices):
        x = torch.rand(2, 8) * 2 + 1
        return x if all(0 < i < 10 for i in indices) else -x * 2, tensor(indices)

    calls = [call(1, 2), call(12, 0), call(9, 3), call(-40, 2**30), call(5, 5 + 5), call(4, 7)]
    model = Guarded()
    program = compiled(model, calls, target, scheme, io)
    actual, expected = (
        [torch.stack(column) for column in zip(*(run(*call) for call in calls), strict=True)]
        for run in (program.run, model)
    )
    assert_close(actual, expected, 0.04 if scheme else 1e-4)


@pytest.mark.parametrize(
    "target", ["xnnpack", "tosa", pytest.param("hifi4", marks=pytest.mark.long)]
)
def test_a_branch_may_guard_against_nan(target):
    class Repair(nn.Module):
        def forward(self, x):
            def look_up(x):
                return x[x.long()] * 2

            return torch.cond(x.isfinite().all(), look_up, torch.zeros_like, (x,))

    program = ld.compile(Repair(), (torch.ones(3),), target)
    assert program.run(tensor([2.5, 0, 1])).tolist() == [2, 5, 0]
    assert program.run(tensor([math.nan, math.inf, 1])).tolist() == [0, 0, 0]


def test_a_predicate_can_be_both_an_output_and_a_condition_on_the_u85():
    def model(x):
        return x > 0.5, torch.where(x > 0.5, x, -x)

    check(
        model, tensor([0.1, 0.9, 0.3, 0.7]), target="ethos-u85-256", quantize="int8", fallbacks=None
    )
