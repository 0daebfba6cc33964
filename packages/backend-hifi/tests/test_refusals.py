"""What the backend cannot take is an error that says where and why."""

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing


def refusal(model, *inputs, **options):
    with pytest.raises(ld.UnsupportedError) as caught:
        ld.compile(testing.as_module(model), inputs, "hifi4", **options)
    return str(caught.value)


def test_all_offenders_are_listed_with_their_lines():
    class Model(torch.nn.Module):
        def forward(self, x):
            first = torch.lgamma(x)
            return first, x.double().exp()

    message = refusal(Model(), randn(3))
    assert "first = torch.lgamma(x)" in message
    assert "one is float64" in message


def test_dynamic_shapes():
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    model = nn.Sequential(nn.Conv1d(3, 4, 3, dilation=2), nn.AvgPool1d(2), nn.Softmax(1))
    assert "without `dynamic_shapes`" in refusal(model, randn(2, 3, 9), dynamic_shapes=shapes)


def test_an_unsupported_input_that_no_operator_reads():
    message = refusal(lambda x, y: (x + 1, y), randn(3), randn(3).half())
    assert "cannot be an input, output or state" in message
    assert "one is float16" in message


def test_a_scheme_that_nnlib_lacks():
    message = refusal(nn.Linear(3, 3), randn(3), quantize=ld.Quantize("dynamic-int8"))
    assert "int8, uint8, int16x8" in message


@pytest.mark.parametrize("name", ["", "2fast", "a-b", "../up", "größe", "a\n", "Math", "ld_sum", 5])
def test_names_that_c_cannot_take(name):
    with pytest.raises(ld.LowerdeckError, match="The option `name` cannot be"):
        ld.compile(nn.ReLU(), (randn(3),), "hifi4", options={"name": name})
