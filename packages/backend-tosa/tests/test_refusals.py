"""What TOSA cannot take is an error that gives the reason and the source line."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing


def compile(model, *inputs, **options):
    return ld.compile(testing.as_module(model), inputs, target="tosa", **options)


REFUSED = {
    "lgamma": (torch.lgamma, randn(5), "tosa has no `aten.lgamma"),
    "float64": (lambda x: x + 1, randn(5).double(), "one is float64"),
    "bfloat16": (lambda x: x.tanh(), randn(5).bfloat16(), "one is bfloat16"),
    "large_constant": (lambda x: x + 2**40, torch.arange(3), "one holds 1099511627776"),
    "large_fill": (
        lambda x: F.pad(x, (1, 1), value=2**40),
        torch.arange(3),
        "padding value fits in int32",
    ),
    "seven_axes": (lambda x: x.exp(), randn([2] * 7), "at most 6 axes, but one has 7"),
    "long_window": (lambda x: F.avg_pool1d(x, 9000, 4500), randn(1, 1, 18000), "one is 9000"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    function, x, reason = REFUSED[name]
    with pytest.raises(ld.UnsupportedError, match=reason):
        compile(function, x)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_every_offender_is_listed_with_its_line(scheme):
    class Model(nn.Module):
        def forward(self, x):
            curved = x.relu().lgamma()
            return curved.erfinv()

    x = randn(5)
    with pytest.raises(ld.UnsupportedError, match="2 operators") as raised:
        compile(Model(), x, quantize=scheme and ld.Quantize(scheme, [(x,)]))
    for words in ("test_refusals.py:", "curved = x.relu().lgamma()", "return curved.erfinv()"):
        assert words in str(raised.value)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_dynamic_shapes(scheme):
    model, x = nn.TransformerEncoderLayer(8, 2, 16), randn(5, 2, 8)
    shapes = ({0: torch.export.Dim("length", min=2, max=9)},)
    with pytest.raises(ld.UnsupportedError, match="compile without `dynamic_shapes`"):
        compile(model, x, dynamic_shapes=shapes, quantize=scheme and ld.Quantize(scheme, [(x,)]))


def test_input_that_no_operator_reads():
    with pytest.raises(ld.UnsupportedError, match=r"cannot be an input or output.*one is float64"):
        compile(lambda x, y: y + 1, randn(3).double(), randn(3))


def test_schemes_that_tosa_lacks():
    with pytest.raises(ld.UnsupportedError, match="Its schemes are: int8, int16x8"):
        compile(nn.Linear(3, 3), randn(1, 3), quantize=ld.Quantize("dynamic-int8"))


def test_int64_input_past_int32():
    program = compile(lambda x: x + 1, torch.arange(2))
    with pytest.raises(ld.LowerdeckError, match="holds 8589934592, but TOSA has no int64"):
        program.run(torch.tensor([1, 2**33]))


@pytest.mark.parametrize("index", [-1, 4])
def test_index_out_of_range_is_an_error_and_the_program_lives_on(index):
    model = nn.Embedding(4, 3)
    program = compile(model, torch.tensor([0, 1]))
    with pytest.raises(ld.LowerdeckError, match="index out of range"):
        program.run(torch.tensor([0, index]))
    assert torch.equal(program.run(torch.tensor([3, 2])), model.weight[[3, 2]])


@pytest.mark.parametrize("function", [lambda x: x + x, lambda x: x * 5, lambda x: x * x])
def test_int64_result_past_int32_is_an_error(function):
    program = compile(function, torch.arange(2))
    with pytest.raises(ld.LowerdeckError, match="does not fit in int32"):
        program.run(torch.tensor([1, 2**30]))


def test_argmin_of_too_many_axes():
    with pytest.raises(ld.UnsupportedError, match="at most 6 axes, but one has 7"):
        compile(lambda x: x.argmin(2), randn([2] * 7))
