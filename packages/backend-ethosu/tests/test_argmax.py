"""Indices of maxima and minima, wholly on the NPU."""

import pytest
import torch

import lowerdeck as ld
from lowerdeck import testing


def with_ties(shape, dtype):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def every_variant(axis):
    return lambda x: (x.argmax(axis), x.argmin(axis, keepdim=True), x.max(axis), x.min(axis))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 100), 1),
        ((2, 1000), 1),
        ((1, 32_000), 1),
        ((1000, 3), 0),
        ((2, 200, 3, 2), 1),
        ((2, 3, 130, 2), -2),
    ],
)
def test_any_depth_and_axis_needs_no_kernel(check, target, dtype, shape, axis):
    others = [(with_ties(shape, dtype),), (torch.full(shape, 7, dtype=dtype),)]
    program = check(every_variant(axis), with_ties(shape, dtype), target=target, then=others)
    assert (program.report.delegate_calls, dict(program.report.kernel_calls)) == (1, {})


@pytest.mark.parametrize("place", [0, 32_767, 32_768, 49_999])
def test_indices_beyond_int16(check, target, place):
    x = torch.full((1, 50_000), -5, dtype=torch.int8)
    x[0, place] = x[0, -1] = -4
    check(lambda x: x.argmax(1), x, target=target)


def test_int32_on_request(check, target):
    program = check(lambda x: x.argmax(1).int(), with_ties((2, 1000), torch.int8), target=target)
    assert program.report.outputs[0].type.dtype == torch.int32
    assert not program.report.kernel_calls


@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_a_classifier_gives_its_class(target, io):
    layer, scores = torch.nn.Linear(8, 1000).requires_grad_(False), torch.randn(4, 8)
    model = testing.as_module(lambda x: (y := layer(x), *y.max(1)))
    quantize = ld.Quantize("int8", [(scores,)], io=io)
    program = ld.compile(model, (scores,), target, quantize=quantize, strict=True)
    assert not program.report.kernel_calls
    rounded, best, index = program.run(scores)
    assert torch.equal(index, rounded.argmax(1))
    testing.assert_close(best, model(scores)[1], 0.02)
