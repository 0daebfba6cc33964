"""Seeded random models and geometries."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import plugins, testing
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import run_graph
from lowerdeck.passes import Pass
from lowerdeck_tosa import api

SEEDS = range(8)


def random_windows(seed):
    """Return a model of several layers with random geometry over one image, and its inputs."""
    rng = random.Random(seed)

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    groups, window, size = rng.choice([1, 2, 4]), pair(2, 4), pair(1, 20)
    padding, rounds_up = [rng.randint(0, side // 2) for side in window], rng.random() < 0.5
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 8, pair(1, 4), pair(1, 4), pair(0, 4), pair(1, 2), groups),
            nn.ConvTranspose2d(4, 4, window, pair(2, 3), pair(0, 2), pair(0, 1), groups),
            nn.MaxPool2d(window, pair(1, 4), padding, pair(1, 2), ceil_mode=rounds_up),
            nn.AvgPool2d(window, pair(1, 4), padding, rounds_up, rng.random() < 0.5),
            nn.Upsample(size, mode="bilinear", align_corners=rng.random() < 0.5),
        ]
    ).requires_grad_(False)
    return lambda x: [layer(x) for layer in layers], (randn(rng.randint(1, 2), 4, *pair(7, 12)),)


def fixed_point_functions(seed):
    """Return a model of all the fixed-point functions, and inputs of a random magnitude."""
    rng = random.Random(seed)
    length, size = rng.randint(2, 300), 10 ** rng.uniform(-3, 3)

    def model(x, y):
        norms = F.layer_norm(x, [length], y[0], y[1]), F.rms_norm(x, [length])
        return (
            *norms,
            x.softmax(-1),
            x.log_softmax(0),
            x / (y.abs() + 1),
            F.silu(x),
            x.argmin(1),
            x @ y.T,
        )

    return model, (randn(3, length) * size, randn(3, length))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_windows_in_float(check, seed):
    model, inputs = random_windows(seed)
    check(model, *inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_models_in_float(check, seed):
    model, inputs = testing.random_model(seed)
    check(model, *inputs, then=[inputs])


@pytest.fixture
def around_integers():
    """Register a plugin that interprets the graph before and after the integer rewrites.

    Both runs get the same random quantized inputs.
    """

    class Plugin:
        def before(self, compilation):
            (graph,) = compilation.module.graphs
            self.inputs = [
                torch.randint(*x.quant.limits, x.shape).to(x.dtype) for x in graph.inputs
            ]
            self.ideal = run_graph(graph, [x.clone() for x in self.inputs])

        def after(self, compilation):
            self.outputs = run_graph(*compilation.module.graphs, [x.clone() for x in self.inputs])

        @hookimpl(trylast=True)
        def edit_pipeline(self, pipeline):
            pipeline.insert_before("check-support", Pass("after", self.after))
            pipeline.insert_before("integers", Pass("before", self.before))

    plugin = Plugin()
    plugins.manager().register(plugin)
    yield plugin
    plugins.manager().unregister(plugin)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", [testing.random_model, random_windows, fixed_point_functions])
def test_interpreter_equals_the_reference_model_bit_for_bit(around_integers, file_of, build, seed):
    """The inputs span their whole integer range, so this also shows that nothing overflows."""
    model, inputs = build(seed)
    quantize = ld.Quantize("int16x8" if seed % 2 else "int8", [inputs])
    data = file_of(ld.compile(testing.as_module(model), inputs, target="tosa", quantize=quantize))
    state = [initial for _, initial in api.read(data).signature.state]
    results = api.ReferenceModel(data).run([*around_integers.inputs, *state])
    for actual, expected in zip(results, around_integers.outputs, strict=False):
        assert torch.equal(actual.long().reshape(expected.shape), expected.long())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("scheme", "steps"), [("int8", 1), ("int16x8", 32)])
def test_fixed_point_stays_near_exact_rounding(around_integers, scheme, steps, seed):
    """The error is at most one quantization step in int8, or 2^-11 of the range in int16."""
    model, inputs = fixed_point_functions(seed)
    quantize = ld.Quantize(scheme, [inputs])
    ld.compile(testing.as_module(model), inputs, target="tosa", quantize=quantize)
    pairs = zip(around_integers.outputs, around_integers.ideal, strict=True)
    distances = [int((actual.long() - ideal.long()).abs().max()) for actual, ideal in pairs]
    assert max(distances) <= steps, distances
