"""Quantized types, ranges, and the graphs that an all-integer scheme gives, in simulation."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn

from lowerdeck import LowerdeckError, Quantize
from lowerdeck.backend import (
    Compilation,
    Floats,
    LoweringTable,
    Policy,
    Quantizable,
    Route,
    Scheme,
    Target,
)
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.ir import Builder, Graph, Quantization, Value, check_graph, ops, run_graph
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.passes import recurrence_by_unrolling, simplify
from lowerdeck.passes.decompositions.attention import attention_by_matmuls
from lowerdeck.quantize import Quantizer
from lowerdeck.quantize.calibration.histogram import Histogram
from lowerdeck.quantize.calibration.ranges import from_range
from lowerdeck.testing import as_module, assert_close
from lowerdeck.testing.random_models import random_model
from lowerdeck.verification import relative_error

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)

POLICY = Policy(
    [Quantizable(Route.DECOMPOSE)],
    Floats.NONE,
    preparations=[attention_by_matmuls, recurrence_by_unrolling],
)
UNSIGNED = [Quantization(torch.uint8, zero_point=128)]
TARGET = Target(
    "integers", "", "", "",
    schemes=[
        Scheme("int8", torch.int8, policy=POLICY),
        Scheme("uint8", torch.uint8, weights=UNSIGNED, policy=POLICY),
        Scheme("int16x8", torch.int16, policy=POLICY),
    ],
)  # fmt: skip


def quantized(model, *batches, scheme="int8", **options):
    compilation = Compilation(TARGET, LoweringTable())
    compilation.module = import_program(torch.export.export(as_module(model), batches[0]))
    quantizer = Quantizer(TARGET, Quantize(scheme, batches, **options))
    simplify(compilation.module.graphs[0], 0)
    quantizer.split(compilation)
    quantizer.quantize(compilation)
    check_graph(compilation.module.graphs[0])
    return compilation.module.graphs[0]


def simulate(graph, *inputs):
    stored = [
        to_stored(value.type, x.clone()) for value, x in zip(graph.inputs, inputs, strict=True)
    ]
    results = run_graph(graph, stored)
    return [to_real(value.type, y) for value, y in zip(graph.outputs, results, strict=True)]


@QUICK
@given(
    st.floats(-1e6, 0), st.floats(0, 1e6), st.sampled_from([torch.int8, torch.uint8, torch.int16])
)
def test_a_range_holds_zero_exactly_and_the_rest_within_half_a_step(low, high, dtype):
    quant = from_range(low, high, dtype)
    x = torch.cat([torch.zeros(1), torch.linspace(low, high, 50)])
    error = (quant.dequantize(quant.quantize(x)) - x).abs()
    assert error[0] == 0
    assert error.max() <= 0.51 * quant.scale


@QUICK
@given(st.permutations(range(3)), st.integers(0, 2), st.integers(0, 1), st.integers(1, 2))
def test_channel_scales_follow_their_channels(order, axis, start, step):
    quant = Quantization(torch.int8).with_scales(torch.tensor([0.1, 2.0, 30.0, 0.5]))
    weight = Value.constant(torch.arange(64).reshape(4, 4, 4).to(torch.int8), quant=quant)
    b = Builder(Graph())
    moved = b.narrow(b.transpose(weight, order), axis, start, 2, step)
    expected = weight.real_data.permute(order).index_select(
        axis, torch.tensor([start, start + step])
    )
    assert moved.dtype == torch.int8
    assert torch.equal(moved.real_data, expected)
    assert torch.equal(b.flatten(moved).real_data, expected.flatten())


@QUICK
@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=4))
def test_a_histogram_keeps_its_counts_as_it_grows(peaks):
    histogram = Histogram()
    for peak in peaks:
        histogram.add(torch.linspace(0, peak, 1001))
    expected = torch.cat([torch.linspace(0, peak, 1001) for peak in peaks]).quantile(0.9).item()
    assert histogram.percentile(90)[1] == pytest.approx(expected, abs=max(peaks) / 200)


def test_the_default_ranges_have_the_least_error():
    torch.manual_seed(0)
    layer, errors = nn.Linear(64, 64).requires_grad_(False), {}
    *batches, fresh = ((randn(rows, 64) * randn(rows, 64),) for rows in (16, 16, 16, 4000))
    for ranges in ("mse", "minmax", "percentile"):
        graph = quantized(layer, *batches, ranges=ranges, percentile=99.9)
        errors[ranges] = relative_error(simulate(graph, *fresh)[0], layer(*fresh))
    assert min(errors, key=errors.get) == Quantize("int8").ranges


@pytest.mark.parametrize("option", ["percentile", "snr_goal"])
@pytest.mark.parametrize("value", ["99", -1, float("nan")])
def test_a_number_out_of_range_or_in_a_string_is_refused(option, value):
    with pytest.raises(LowerdeckError, match=f"`{option}` is .*, not {value!r}"):
        Quantize("int8", **{option: value})


def test_a_percentile_leaves_outliers_out():
    x = torch.rand(10_000)
    x[0] = 50
    scales = [
        quantized(lambda x: x + x.flip(0), (x,), ranges=ranges, percentile=99.9)
        .inputs[0]
        .quant.scale
        for ranges in ("minmax", "percentile")
    ]
    assert scales == pytest.approx([50 / 255, 1 / 255], rel=0.05)


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("int8", torch.int8), ("uint8", torch.uint8), ("int16x8", torch.int16)]
)
def test_a_layer_takes_its_relus_range_and_needs_no_conversion(scheme, dtype):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)), randn(2, 3, 8, 8)
    graph = quantized(model, (x,), scheme=scheme)
    assert all(node.output.dtype == dtype and node.op is not ops.quantize for node in graph)
    conv = next(node for node in graph if node.op is ops.conv)
    assert conv.output.quant == graph.outputs[0].quant
    assert (conv.inputs[1].quant.axis is None) == (scheme == "uint8")
    assert_close(simulate(graph, x), model(x).detach(), tolerance=0.02)


def test_one_layer_can_have_16_bits():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), randn(16, 8)
    graph = quantized(model, (x,), precision={"1": "int16x8"})
    widths = [(n.inputs[0].quant.width, n.output.quant.width) for n in graph if n.op is ops.linear]
    assert widths == [(8, 16), (16, 16), (8, 8)]
    assert_close(simulate(graph, x), model(x).detach(), tolerance=0.02)


def test_an_elementwise_chain_of_one_input_is_not_quantized_inside():
    graph = quantized(lambda x, y: (x * F.softplus(x).tanh()) * y, (randn(40), randn(40)))
    assert [node.op for node in graph if node.output.quant] == [ops.mul, ops.mul]


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("form", ["constant", "input", "fill", "product"])
def test_a_mask_does_not_ruin_a_range(form, fill):
    hidden = torch.ones(16, 16, dtype=torch.bool).triu(1)
    mask = torch.zeros(16, 16).masked_fill(hidden, fill)
    masked = {
        "constant": lambda x, given: x + mask,
        "input": lambda x, given: x + given,
        "fill": lambda x, given: x.masked_fill(hidden, fill),
        "product": lambda x, given: x + (given < 0).float() * max(fill, -3e38),
    }[form]
    x = randn(4, 16, 16)
    (result,) = simulate(quantized(lambda *xs: masked(*xs).softmax(-1), (x, mask)), x, mask)
    assert not result[:, hidden].any()
    assert_close(result, (x + mask).softmax(-1), tolerance=0.05)


def test_recurrent_layers_are_unrolled():
    model, x = nn.GRU(4, 8).requires_grad_(False), randn(3, 4, 4)
    graph = quantized(model, (x,))
    assert sum(node.op is ops.linear for node in graph) >= 3
    assert_close(simulate(graph, x), model(x), tolerance=0.05)


@pytest.mark.parametrize("seed", range(12))
def test_random_models_stay_close_at_16_bits(seed):
    model, inputs = random_model(seed)
    graph = quantized(model, inputs, scheme="int16x8")
    assert all(value.quant for value in (*graph.inputs, *graph.states, *graph.outputs))
    assert_close(simulate(graph, *inputs), model(*inputs), tolerance=0.05)
