"""The exact rewrites of copies and first layers change the cycles, and no bit of the results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close
from lowerdeck_ethosu import passes

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"


def image(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


@pytest.fixture
def ratios(monkeypatch):
    """Return a function that gives each figure of the estimate over that without `speed-up`."""

    def compare(model, x, target, memory_mode="Shared_Sram"):
        model, options = as_module(model).eval(), {"memory_mode": memory_mode}
        exported, quantize = torch.export.export(model, (x,)), ld.Quantize("int8", [(x,)])
        fast = ld.compile(exported, target=target, quantize=quantize, options=options)
        monkeypatch.setattr(passes, "_speed_up", lambda _: None)
        plain = ld.compile(exported, target=target, quantize=quantize, options=options)
        result = fast.run(x)
        assert result.equal(plain.run(x))
        assert_close(result, model(x).detach(), 0.05)
        ours, theirs = (each.report.to_dict()["estimate"] for each in (fast, plain))
        return {name: ours[name] / theirs[name] for name in ("npu_cycles", "npu_scratch_bytes")}

    return compare


@pytest.mark.parametrize("shape", [(1, 3, 16, 32), (1, 2, 18, 15), (1, 4, 7, 49)], ids=str)
def test_u85_interleaves_planes_with_a_convolution(ratios, shape):
    model = nn.Conv2d(shape[1], 16, 1)
    assert ratios(model, torch.randn(shape), U85, "Sram_Only")["npu_cycles"] < 0.8


@pytest.mark.parametrize("shape", [(1, 16, 12, 12), (1, 40, 1, 70)], ids=str)
def test_parts_of_a_concatenation_are_copied_and_rescaled_faster(ratios, target, shape):
    def model(x):
        small = x.tanh()
        return torch.cat([x, small, small.relu()], 1)

    assert ratios(model, image(*shape), target)["npu_cycles"] < 0.9


@pytest.mark.parametrize(("window", "padding"), [(3, 1), (2, 0), (5, 2), (4, 1)])
def test_a_stem_of_few_channels_fills_its_bricks(ratios, window, padding):
    model = nn.Sequential(
        nn.Conv2d(3, 8, window, 2, padding), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)
    )
    assert ratios(model, image(1, 3, 16, 24), U55)["npu_scratch_bytes"] < 1


def test_a_strided_shortcut_needs_no_slice(ratios):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.body = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 64, 3, 2, 1)
            self.shortcut = nn.Conv2d(32, 64, 1, 2)

        def forward(self, x):
            x = self.first(x)
            return self.body(x) + self.shortcut(x)

    assert ratios(Block(), image(1, 16, 16, 16), U85, "Sram_Only")["npu_cycles"] < 1


@pytest.mark.parametrize("npu", [U65, U85])
def test_a_shallow_input_in_dram_is_copied_to_the_cache(ratios, npu):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1))
    assert ratios(model, image(1, 3, 96, 96), npu, "Dedicated_Sram_384KB")["npu_cycles"] < 0.8


def test_padding_of_one_channel_goes_into_the_convolution(check, target):
    filters = torch.randn(4, 1, 4, 2)

    def model(x):
        return F.conv2d(F.pad(x, (0, 1, 1, 2)), filters).amax((2, 3))

    program = check(model, torch.randn(1, 1, 9, 7), target=target, quantize="int8")
    assert all(layer.origin.op != "pad" for layer in program.report.estimate.layers)
    assert program.report.estimate.layers[0].kernels == ["Conv2D"]
