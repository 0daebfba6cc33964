"""Convolutions and pools of every geometry and type, on stand-ins as strict as nnlib."""

import random

import pytest
from torch import nn, randn

import lowerdeck as ld

CONV_TYPES = {
    None: "f32",
    "int8": "v2_per_chan_sym8sxasym8s",
    "uint8": "asym8uxasym8u",
    "int16x8": "v2_per_chan_sym8sxsym16s",
}


class SideBySide(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *xs):
        return [layer(x) for layer, x in zip(self.layers, xs, strict=True)]


@pytest.fixture
def check_layers(check):
    def compare(cases, scheme):
        inputs = [randn(shape) + 0.5 for _, shape in cases]
        io = "int16" if scheme == "int16x8" else scheme
        quantize = scheme and ld.Quantize(scheme, [inputs], io=io)
        kernels = check(SideBySide(layer for layer, _ in cases), *inputs, quantize=quantize)
        return {name for names in kernels.values() for name in names}

    return compare


@pytest.mark.parametrize("scheme", CONV_TYPES)
def test_convolutions(check_layers, scheme):
    kernels = check_layers(
        [
            (nn.Conv2d(3, 5, (3, 2), (3, 1), (2, 1)), (1, 3, 9, 7)),
            (nn.Conv2d(4, 3, 3), (3, 4, 5, 5)),  # The images of the result are not aligned.
            (nn.Conv2d(4, 8, 5, padding=2), (1, 4, 3, 2)),  # The window is larger than the image.
            (nn.Conv2d(5, 6, 1), (2, 5, 4, 3)),
            (nn.Conv2d(4, 6, 1, 2), (1, 4, 7, 8)),
            (nn.Conv2d(2, 6, 2, 3, 1), (1, 2, 8, 9)),
            (nn.Conv2d(3, 6, (3, 2), (2, 1), 1, groups=3), (2, 3, 6, 7)),
            (nn.Conv2d(4, 4, (1, 3), 2, groups=4), (1, 4, 6, 7)),
            (nn.Conv2d(4, 6, 3, groups=2), (1, 4, 5, 6)),
            (nn.Conv2d(2, 4, 3, (1, 2), 2, (2, 3)), (2, 2, 7, 11)),
            (nn.Conv1d(3, 7, 5, 3, 2), (1, 3, 32)),
            (nn.Conv1d(4, 4, 3, padding=4, dilation=4, groups=4), (2, 4, 21)),
            (nn.Conv3d(2, 4, (2, 3, 3), padding=1), (1, 2, 3, 4, 4)),
            (nn.ConvTranspose2d(3, 4, (3, 5), (2, 3), 1, (1, 2)), (2, 3, 4, 3)),
            (nn.ConvTranspose1d(4, 2, 2, 4, output_padding=3), (1, 4, 9)),
            (nn.ConvTranspose2d(4, 4, 3, 2, groups=2), (1, 4, 3, 3)),
        ],
        scheme,
    )
    assert {f"conv2d_{kind}_{CONV_TYPES[scheme]}" for kind in ("std", "depthwise")} <= kernels
    # Our own C only copies the taps of a dilated convolution.
    assert {name for name in kernels if name.startswith("ld_")} <= {"ld_take_i32"}


@pytest.mark.parametrize(
    ("scheme", "average", "maximum"),
    [(None, "f32", "f32"), ("int8", "8", "8"), ("uint8", "8", "asym8u"), ("int16x8", "16", "16")],
)
def test_pools(check_layers, scheme, average, maximum):
    kernels = check_layers(
        [
            (nn.MaxPool2d((3, 2), (2, 1), 1), (2, 3, 7, 6)),
            (nn.MaxPool2d(3, 2, ceil_mode=True), (1, 1, 8, 6)),
            (nn.MaxPool2d(2, dilation=2), (1, 2, 7, 7)),
            (nn.MaxPool2d(5, 1, 2), (1, 2, 3, 4)),
            (nn.MaxPool1d(2, 3), (1, 4, 11)),
            (nn.AvgPool2d((2, 3), (1, 2), 1, count_include_pad=False), (2, 3, 7, 6)),
            (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (1, 1, 8, 10)),
            (nn.AvgPool2d(5, 1, 2, count_include_pad=False), (1, 2, 3, 4)),
            (nn.AvgPool2d((2, 4), 1), (1, 3, 5, 6)),
            (nn.AvgPool1d(300, 20), (1, 2, 400)),
        ],
        scheme,
    )
    assert {f"avgpool_{average}", f"maxpool_{maximum}"} <= kernels


def random_convolution(rng):
    def pair(most, least=1):
        return rng.randint(least, most), rng.randint(least, most)

    groups, window, dilation = rng.choice([1, 1, 2, 3]), pair(4), rng.choice([(1, 1), pair(3)])
    channels, filters = (groups * each for each in pair(3))
    geometry = {"stride": pair(4), "padding": pair(2, 0), "dilation": dilation, "groups": groups}
    kind = rng.choice([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
    least = [
        5 if kind is nn.ConvTranspose2d else max((side - 1) * step + 1 - 2 * padding, 1)
        for side, step, padding in zip(window, dilation, geometry["padding"], strict=True)
    ]
    shape = (rng.randint(1, 2), channels, *(size + rng.randint(0, 5) for size in least))
    return kind(channels, filters, window, **geometry), shape


@pytest.mark.parametrize("seed", range(3))
def test_random_geometries(check_layers, seed):
    rng = random.Random(seed)
    check_layers([random_convolution(rng) for _ in range(15)], None)
