"""The compile-time check of Vela's command stream, and the workarounds for what it finds."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close
from lowerdeck_ethosu import emitter
from lowerdeck_ethosu.vela import driver
from lowerdeck_ethosu.workarounds import fault_isolation, stream_check
from tests.ethosu_reference import beside_reference_model

U55 = "ethos-u55-128"


def image():
    return torch.randn(1, 8, 9, 7).to(memory_format=torch.channels_last)


class Faulty(nn.Conv2d):
    """A layer that the fixture `isolated` miscompiles, unless it is isolated from its slice."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=1)

    def forward(self, x):
        return super().forward(x[:, :, 1:])


def convolutions(count):
    layers = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(count)]
    for layer in layers:
        nn.init.dirac_(layer.weight).detach().add_(torch.randn(8, 8, 3, 3) * 0.01)
    return [each for layer in layers for each in (layer, nn.ReLU())]


@pytest.fixture
def isolated(monkeypatch):
    """Plant a fault between a slice and a convolution, and return a list of the isolated nodes."""
    found, search, safe = (
        [],
        fault_isolation.FaultIsolator.find_correct_graph,
        emitter.NpuEmitter._separated_if_needed,
    )

    def keep(*arguments):
        source, is_strict = search(*arguments)
        found.extend(source.isolated)
        return source, is_strict

    def unsafe(out, x, reader):
        operand = safe(out, x, reader)
        if (operand.operator, reader.operator) != ("SLICE", "CONV2D"):
            return operand
        return out.operator("CLAMP", [x], x.shape, low=b"\0", high=b"\x7f", nan_mode=1)

    monkeypatch.setattr(emitter.NpuEmitter, "_separated_if_needed", unsafe)
    monkeypatch.setattr(fault_isolation.FaultIsolator, "find_correct_graph", keep)
    return found


@pytest.fixture
def change_vela_results(monkeypatch):
    """Return a function that makes every result of Vela's pass through a given change."""

    def apply(change):
        real = driver.compile_tosa
        monkeypatch.setattr(driver, "compile_tosa", lambda *a, **k: change(real(*a, **k)))

    return apply


def test_faults_far_apart_are_each_isolated(check, isolated):
    model = nn.Sequential(Faulty(), *convolutions(30), Faulty())
    check(model, image(), target=U55, quantize="int8", tolerance=0.1)
    assert sorted(node.origin.module for node in isolated) == ["0", "61"]


def test_a_fault_that_does_not_reach_the_output_is_found(check, isolated):
    """The first channel's bias is the maximum, whatever the other channels hold."""
    layer = Faulty()
    layer.bias.detach()[0] = 4
    layer.weight.detach()[0] = 0
    model = nn.Sequential(layer, as_module(lambda x: x.amax()))
    check(model, image(), target=U55, quantize="int8")
    assert isolated


def test_a_fault_without_a_workaround_is_named_in_a_large_model(isolated, monkeypatch):
    monkeypatch.setattr(emitter, "can_be_separated", lambda *_: False)
    model, x = nn.Sequential(*convolutions(15), Faulty(), *convolutions(15)).eval(), (image(),)
    with pytest.raises(
        ld.UnsupportedError, match=r'`conv2d` cannot be compiled(?s:.*)"30": "float"'
    ):
        ld.compile(model, x, U55, quantize=ld.Quantize("int8", [x]))


def test_a_tensor_that_vela_renames_is_not_taken_for_a_fault(check, change_vela_results):
    def rename(compiled):
        first, *others = compiled.operations
        renamed = [replace(each, result=first.result) for each in others[:1]]
        return replace(compiled, operations=[replace(first, result=""), *renamed, *others[1:]])

    change_vela_results(rename)
    check(nn.Sequential(*convolutions(3)), image(), target=U55, quantize="int8")


def test_a_miscompiled_schedule_is_replaced_by_a_correct_one(check, change_vela_results):
    def blank(compiled):
        is_spared = compiled.schedule.optimize == "Size"
        nothing = bytes(len(compiled.commands))
        return compiled if is_spared else replace(compiled, commands=nothing, cycles=1)

    change_vela_results(blank)
    check(nn.Sequential(*convolutions(2)), image(), target=U55, quantize="int8")


@pytest.mark.parametrize(
    "model",
    [lambda i: torch.arange(200, dtype=torch.int32)[i - 1000], lambda i: i[:, None].expand(-1, 2)],
    ids=["only_the_example_is_in_range", "any_number"],
)
def test_models_with_integer_inputs_are_checked_too(change_vela_results, model):
    change_vela_results(
        lambda compiled: replace(compiled, outputs=[replace(compiled.outputs[0], offset=4)])
    )
    indices = torch.tensor([1001, 1100, 1050, 1199], dtype=torch.int32)
    with pytest.raises(ld.UnsupportedError, match="fails on or miscompiles"):
        ld.compile(as_module(model), (indices,), "ethos-u85-256")


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_reflecting_pad_is_right_without_the_check(check, monkeypatch, mode):
    monkeypatch.setattr(stream_check.StreamCheck, "accepts", lambda *_: True)
    model = nn.Sequential(
        *(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Upsample(scale_factor=2, mode=mode)),
        *(nn.ReflectionPad2d(2), nn.Conv2d(16, 3, 5)),
    )
    check(model, torch.randn(1, 8, 8, 8), target=U55, quantize="int8")


@pytest.mark.long
def test_a_fault_in_a_long_stream_is_isolated(isolated):
    model = nn.Sequential(*convolutions(28), nn.AvgPool2d((8, 4)), nn.AvgPool2d((8, 4)), Faulty())
    x = (F.interpolate(torch.randn(1, 8, 8, 8) * 4, (512, 128)),)
    with beside_reference_model() as compared:
        program = ld.compile(model.eval(), x, U55, quantize=ld.Quantize("int8", [x]))
        assert_close(program.run(*x), model(*x), 0.1)
    assert compared
    assert isolated
