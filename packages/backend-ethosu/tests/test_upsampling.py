"""Upsampling, transposed convolutions and skip connections: results, and the NPU's operations."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module

U55, U85 = "ethos-u55-128", "ethos-u85-256"
COPIES = {"MemoryCopy", "Rescale", "Transpose"}


def image(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def int8s(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def operations(program):
    """Count the NPU's operations by kind."""
    layers = program.report.estimate.layers
    return Counter(each.kernels[0] for each in layers if "CPU" not in each.kernels[0])


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)], ids=["rows_first", "columns_first"])
@pytest.mark.parametrize("factor", [2, 4])
def test_repeating_rows_and_columns_is_a_resize(check, target, factor, axes):
    def model(x):
        return x.repeat_interleave(factor, axes[0]).repeat_interleave(factor, axes[1])

    program = check(model, int8s(1, 5, 7, 12), target=target)
    assert set(operations(program)) == {"AvgPool" if target == U55 else "Resize"}


@pytest.mark.parametrize("seed", range(8))
def test_random_repeats_are_exact(check, target, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 1, 2]), draw.randint(1, 6), draw.randint(2, 6), draw.choice([3, 16])]
    repeats = [(draw.choice([2, 2, 3, 8]), draw.randrange(4)) for _ in range(draw.randint(1, 3))]

    def model(x):
        for count, axis in repeats:
            x = x.repeat_interleave(count, axis)
        return x

    check(model, int8s(*shape).to(draw.choice([torch.int8, torch.int16])), target=target)


def test_repeating_runs_longer_than_an_axis_of_the_npu(check, target):
    check(lambda x: x.repeat_interleave(2, 0), int8s(2, 70_000), target=target)


@pytest.mark.parametrize(
    "npu", ["ethos-u55-32", "ethos-u65-512", "ethos-u85-128", "ethos-u85-2048"]
)
def test_upsampling_on_the_smallest_and_largest_npus(check, npu):
    def model(x, signal):
        enlarged = (
            F.interpolate(x.tanh(), scale_factor=2, mode=m) for m in ("nearest", "bilinear")
        )
        return torch.cat([*enlarged], 1), F.interpolate(signal, scale_factor=4, mode="linear")

    check(model, image(1, 24, 7, 9), torch.randn(1, 16, 10), target=npu, quantize="int8")


def test_nearest_upsampling_of_a_signal_is_a_resize(check, target):
    model = nn.Sequential(nn.Conv1d(1, 16, 3), nn.Upsample(scale_factor=2), nn.Conv1d(16, 1, 3))
    program = check(model.eval(), torch.randn(1, 1, 40), target=target, quantize="int8")
    assert not COPIES & set(operations(program))


class Skip(nn.Module):
    """One level of a U-Net, whose skip connection has a wider range than its other branch."""

    def __init__(self, upsample):
        super().__init__()
        self.encode, self.down = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2, 1)
        self.upsample, self.decode = upsample, nn.Conv2d(32, 16, 1)

    def forward(self, x):
        skip = self.encode(x).relu()
        return self.decode(torch.cat([self.upsample(self.down(skip)), skip], 1))


UPSAMPLERS = {
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "transposed_2": lambda: nn.ConvTranspose2d(16, 16, 2, 2),
    "transposed_3": lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1, 1),
    "transposed_4": lambda: nn.Sequential(nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.Tanh()),
    "pixel_shuffle": lambda: nn.Sequential(nn.Conv2d(16, 64, 1), nn.SiLU(), nn.PixelShuffle(2)),
}


@pytest.mark.parametrize("upsampler", UPSAMPLERS)
def test_a_level_of_a_u_net_needs_no_copy_or_transpose(check, target, upsampler):
    model = Skip(UPSAMPLERS[upsampler]()).eval()
    program = check(model, image(1, 16, 16, 12), target=target, quantize="int8")
    assert not COPIES & set(operations(program))


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize(("planes", "factor"), [(2, 2), (3, 3), (3, 4), (8, 2)])
def test_a_pixel_shuffle_into_planes(check, target, planes, factor, scheme):
    model = nn.Sequential(nn.Conv2d(5, planes * factor**2, 3), nn.ReLU(), nn.PixelShuffle(factor))
    check(model.eval(), torch.randn(1, 5, 9, 7), target=target, quantize=scheme)


def test_u85_shuffles_pixels_into_planes_as_fast_as_it_runs_a_transposed_convolution(check):
    shuffle = nn.Sequential(nn.Conv2d(16, 12, 1), nn.PixelShuffle(2))
    programs = (
        check(model.eval(), torch.randn(1, 16, 16, 16), target="ethos-u85-256", quantize="int8")
        for model in (shuffle, nn.ConvTranspose2d(16, 3, 2, 2))
    )
    shuffled, transposed = (each.report.to_dict()["estimate"]["npu_cycles"] for each in programs)
    assert shuffled <= 1.1 * transposed


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize(("window", "stride"), [((3, 3), (3, 3)), ((5, 2), (2, 1))])
def test_transposed_convolutions_of_other_strides(check, target, window, stride, scheme):
    model = nn.ConvTranspose2d(5, 9, window, stride, padding=(1, 0)).eval()
    check(model, image(1, 5, 4, 6), target=target, quantize=scheme)


def test_u85_keeps_its_transposed_convolution_where_phases_would_multiply_many_zeros(check):
    model = nn.ConvTranspose2d(160, 4, 3, 2).eval()
    program = check(model, image(1, 160, 3, 3), target=U85, quantize="int8")
    assert operations(program)["Conv2D"] == 4


@pytest.mark.parametrize("factors", [(2, 2), (4, 2), (3, 4)], ids=str)
def test_bilinear_upsampling_rounds_once(target, factors):
    """The input is on its grid, and has a second reader, so it keeps a scale of its own."""

    def model(x):
        return F.interpolate(x, scale_factor=factors, mode="bilinear"), x.amax(1)

    x = int8s(1, 8, 5, 6).float().to(memory_format=torch.channels_last)
    x[0, 0, 2, 2:4] = torch.tensor([-128, 127])
    quantize = ld.Quantize("int8", [(x,)], ranges="minmax")
    program = ld.compile(as_module(model), (x,), target, quantize=quantize, strict=True)
    expected = model(x)[0]
    step = (expected.max() - expected.min()) / 255
    assert (program.run(x)[0] - expected).abs().max() <= 0.52 * step
    if target == U55:
        assert operations(program)["DepthwiseConv2D"] >= factors[0] * factors[1]
    else:
        assert operations(program)["Resize"] == (3 not in factors)


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_u85_interpolates_straight_into_a_concatenation(check, scheme):
    model = Skip(nn.Upsample(scale_factor=2, mode="bilinear")).eval()
    found = operations(check(model, image(1, 16, 16, 12), target=U85, quantize=scheme))
    assert found["Resize"] == 1
    assert not {"Rescale", "Transpose"} & set(found)
    # Three convolutions, the resize, and the skip connection's copy, with a no-op at 16 bits.
    assert found.total() == (5 if scheme == "int8" else 6)


@pytest.mark.parametrize("reader", [nn.Identity(), nn.ReLU(), nn.Hardswish()], ids=str)
def test_sharing_a_range_with_the_result_does_not_clip_the_operand_of_a_resize(check, reader):
    """Peaks stand alone, so that interpolation lowers them, and troughs pull their neighbours."""
    x = torch.zeros(1, 8, 6, 6).to(memory_format=torch.channels_last)
    x[..., 2, 2], x[..., 2, 3] = 20, -20
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), reader)
    check(model, x, target=U85, quantize="int8", tolerance=0.02)
