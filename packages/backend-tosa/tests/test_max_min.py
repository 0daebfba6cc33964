"""Max, min, argmax and argmin in every variant at ranks 0 to 4, in float and quantized."""

import itertools
import math

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck import testing

SHAPES = [(), (7,), (4, 5), (3, 1, 5), (2, 3, 4, 5)]
every_rank = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"rank{len(shape)}")
every_scheme = pytest.mark.parametrize("scheme", [None, "int8", "int16x8"])


def with_ties(shape):
    """Return a few repeated values, so far apart that rounding neither makes nor breaks a tie."""
    return torch.tensor([-3.0, -1.5, 2.0, 3.0])[torch.randint(4, shape)]


def axes_of(x):
    return range(-1, max(x.dim() - 1, 0))


def with_and_without_keepdim(function, axes):
    return [function(axis, keepdim) for axis in axes for keepdim in (False, True)]


@every_scheme
@every_rank
@pytest.mark.parametrize(("reduce", "operator"), [("amax", "REDUCE_MAX"), ("amin", "REDUCE_MIN")])
def test_amax_and_amin_over_any_axes(check, reduce, operator, shape, scheme):
    counts = range(len(shape) + 1)
    subsets = [axes for n in counts for axes in itertools.combinations(range(len(shape)), n)]
    x = torch.randn(shape) + 4
    operators = check(
        lambda x: with_and_without_keepdim(getattr(x * 2, reduce), subsets), x, quantize=scheme
    )
    assert (operator in operators) == bool(shape)


@every_scheme
@every_rank
def test_max_and_min_of_a_whole_tensor_and_of_two_tensors(check, shape, scheme):
    def model(x, y):
        return x.max(), x.min(), torch.max(x, y), torch.min(x, y)

    operators = check(model, with_ties(shape), with_ties(shape[-1:]), quantize=scheme)
    assert {"MAXIMUM", "MINIMUM"} <= set(operators)
    assert ({"REDUCE_MAX", "REDUCE_MIN"} <= set(operators)) == bool(shape)


@every_scheme
@every_rank
def test_unused_indices_cost_no_argmax(check, shape, scheme):
    def model(x):
        x = x * 2
        return [
            pair.values for f in (x.max, x.min) for pair in with_and_without_keepdim(f, axes_of(x))
        ]

    operators = check(model, with_ties(shape), quantize=scheme)
    assert "ARGMAX" not in operators
    assert ({"REDUCE_MAX", "REDUCE_MIN"} <= set(operators)) == bool(shape)


@every_scheme
@every_rank
def test_used_indices_break_ties_as_pytorch_does(check, shape, scheme):
    def model(x):
        return [
            tuple(pair) for f in (x.max, x.min) for pair in with_and_without_keepdim(f, axes_of(x))
        ]

    assert "ARGMAX" in check(model, with_ties(shape), quantize=scheme)


@every_scheme
@every_rank
def test_argmax_and_argmin(check, shape, scheme):
    def model(x):
        return [with_and_without_keepdim(f, [None, *axes_of(x)]) for f in (x.argmax, x.argmin)]

    assert "ARGMAX" in check(model, with_ties(shape), quantize=scheme)


def test_nan_and_infinities(check):
    inf, nan = math.inf, math.nan
    x = torch.tensor(
        [[1, nan, 3, nan], [-inf, -inf, -inf, -inf], [inf, inf, inf, inf], [0, inf, -inf, 0]]
    )
    check(lambda x: (*x.max(1), *x.min(1), torch.max_pool1d(x, 2)), x)


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_argmin_tells_the_lowest_quantized_values_apart(scheme, file_of, vela):
    """An argmin computed as the argmax of -x would overflow on the lowest integer."""
    x = torch.tensor([[-1.0, 1.0, 0.0]])
    quantize = ld.Quantize(scheme, [(x,)], ranges="minmax")
    model = testing.as_module(lambda x: x.argmin(1))
    program = ld.compile(model, (x,), target="tosa", quantize=quantize)
    quant = program.report.inputs[0].type.quant
    steps = quant.limits[0] + torch.tensor([[1, 0, 0]])
    assert program.run(quant.dequantize(steps)).tolist() == [1]
    vela("U85", file_of(program))


def test_indices_feed_a_quantized_lookup(check_integers):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(5, 8), nn.Linear(8, 6)

        def forward(self, scores):
            peaks, tokens = scores.max(-1)
            return self.head(self.embed(tokens)) * peaks[:, None], tokens

    operators = check_integers(Decoder(), with_ties((6, 5)), npus=["U85"])
    assert {"ARGMAX", "REDUCE_MAX", "GATHER"} <= set(operators)
