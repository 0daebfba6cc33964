"""Convolutions, pools and resizes of every geometry run in the delegate and match PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn

from lowerdeck import testing

QUICK = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def at_most_half(padding, window):
    """Limit a pool's padding to half of its window, as PyTorch requires."""
    return tuple(min(size, side // 2) for size, side in zip(padding, window, strict=True))


CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(3, 5, 3, padding=1), (2, 3, 7, 8)),
    "unbatched": (lambda: nn.Conv2d(3, 5, 3, bias=False), (3, 7, 8)),
    "grouped": (lambda: nn.Conv2d(6, 4, (3, 2), 2, groups=2), (1, 6, 9, 8)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4), (1, 4, 7, 8)),
    "depth_multiplier": (lambda: nn.Conv2d(3, 6, 3, groups=3), (1, 3, 7, 8)),
    "same_even_window": (lambda: nn.Conv2d(2, 3, 4, padding="same"), (1, 2, 7, 8)),
    "reflect": (lambda: nn.Conv2d(2, 3, 5, padding=2, padding_mode="reflect"), (1, 2, 7, 8)),
    "replicate": (lambda: nn.Conv2d(2, 3, 5, padding=2, padding_mode="replicate"), (1, 2, 7, 8)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (1, 2, 7, 8)),
    "1d": (lambda: nn.Conv1d(3, 7, 5, 3, 2), (2, 3, 20)),
    "1d_depthwise": (lambda: nn.Conv1d(4, 4, 3, dilation=3, groups=4), (1, 4, 20)),
    "3d": (lambda: nn.Conv3d(2, 3, (3, 2, 3), (2, 1, 1), 1), (2, 2, 6, 5, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 4, 2, 1), (2, 4, 5, 6)),
    "transposed_grouped": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 0, 1, groups=2), (1, 4, 5, 6)),
    "transposed_1d": (lambda: nn.ConvTranspose1d(4, 3, 6, 3, 2, 1), (1, 4, 9)),
    "transposed_3d": (lambda: nn.ConvTranspose3d(2, 3, 3, 2, 1, 1), (1, 2, 3, 4, 3)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_activation(check, name):
    build, shape = CONVOLUTIONS[name]
    check(nn.Sequential(build(), nn.Hardtanh(-0.3, 0.4)), randn(shape))


@QUICK
@given(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(1, 3), pairs(1, 2))
def test_convolution_geometry(window, stride, padding, dilation, groups, widths):
    inputs, outputs = (groups * width for width in widths)
    layer = nn.Conv2d(inputs, outputs, window, stride, padding, dilation, groups)
    testing.check(layer, randn(2, inputs, 8, 7), target="xnnpack")


@QUICK
@given(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(0, 1), pairs(1, 2), st.integers(1, 2))
def test_transposed_convolution_geometry(window, stride, padding, extra, dilation, groups):
    # PyTorch requires the output padding to be less than the stride or the dilation.
    extra = tuple(min(e, max(s, d) - 1) for e, s, d in zip(extra, stride, dilation, strict=True))
    layer = nn.ConvTranspose2d(2, 4, window, stride, padding, extra, groups, dilation=dilation)
    testing.check(layer, randn(2, 2, 8, 7), target="xnnpack")


@QUICK
@given(pairs(1, 4), pairs(1, 4), pairs(0, 2), pairs(1, 2), st.booleans())
def test_max_pool_geometry(window, stride, padding, dilation, ceil_mode):
    padding = at_most_half(padding, window)
    layer = nn.MaxPool2d(window, stride, padding, dilation, ceil_mode=ceil_mode)
    testing.check(layer, randn(2, 3, 8, 7) - 2, target="xnnpack")


@QUICK
@given(
    pairs(1, 4), pairs(1, 4), pairs(0, 2), st.booleans(), st.booleans(), st.sampled_from([None, 3])
)
def test_average_pool_geometry(window, stride, padding, ceil_mode, count_padding, divisor):
    padding = at_most_half(padding, window)
    layer = nn.AvgPool2d(window, stride, padding, ceil_mode, count_padding, divisor)
    testing.check(layer, randn(2, 3, 8, 7), target="xnnpack")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.MaxPool1d(3, 2, 1), (2, 3, 11)),
        (nn.AvgPool1d(3, 2, 1), (2, 3, 11)),
        (nn.MaxPool3d(2, padding=1), (1, 2, 4, 5, 6)),
        (nn.AvgPool3d(2, padding=1), (1, 2, 4, 5, 6)),
        (nn.AdaptiveAvgPool1d(1), (2, 3, 11)),
        (nn.AdaptiveAvgPool2d(1), (2, 3, 5, 7)),
        (nn.AdaptiveAvgPool2d((2, 3)), (2, 3, 6, 9)),
        (nn.AdaptiveAvgPool2d((3, 8)), (2, 3, 7, 5)),
        (nn.AdaptiveMaxPool2d((1, 3)), (2, 3, 5, 7)),
        (nn.AdaptiveMaxPool1d(1), (2, 3, 7)),
        (nn.Upsample(scale_factor=2), (1, 3, 4, 5)),
        (nn.Upsample(scale_factor=1.7), (1, 3, 4, 5)),
        (nn.Upsample(size=7, mode="nearest-exact"), (1, 3, 5)),
        (nn.Upsample(size=(7, 3), mode="bilinear"), (2, 3, 4, 5)),
        (nn.Upsample(size=(7, 9), mode="bilinear", align_corners=True), (2, 3, 4, 5)),
        (nn.Upsample(size=1, mode="bilinear", align_corners=True), (2, 3, 4, 5)),
        (nn.Upsample(scale_factor=1.7, mode="bilinear"), (1, 3, 4, 5)),
        (nn.Upsample(scale_factor=2, mode="linear"), (1, 3, 5)),
        (nn.Upsample(scale_factor=2, mode="bicubic"), (1, 3, 4, 5)),
        (nn.PixelShuffle(2), (1, 8, 3, 4)),
        (nn.PixelUnshuffle(2), (1, 2, 4, 6)),
        (nn.ChannelShuffle(2), (1, 6, 3, 4)),
        (nn.Unfold(2), (1, 2, 4, 5)),
    ],
    ids=str,
)
def test_pools_and_resizes(check, layer, shape):
    check(layer, randn(shape))


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_resize_after_two_layers_is_one_node(check, emitted_nodes, align_corners):
    resize = nn.Upsample((9, 4), mode="bilinear", align_corners=align_corners)
    check(nn.Sequential(nn.Conv2d(2, 16, 1), nn.Conv2d(16, 3, 1), resize), randn(1, 2, 5, 7))
    assert [kind for kind, _ in emitted_nodes].count("resize_bilinear") == 1


def test_computed_filters_become_a_product(check):
    check(F.conv2d, randn(1, 2, 5, 5), randn(3, 2, 2, 2))


def test_channels_last_io_needs_no_transpose(check):
    x = randn(2, 3, 6, 5).to(memory_format=torch.channels_last)
    program = check(nn.Conv2d(3, 4, 3), x, then=[(randn(2, 3, 6, 5),)])
    assert program.run(x).is_contiguous(memory_format=torch.channels_last)
    assert program.report.memory.scratch_bytes == 0


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_padded_average_pool_between_layers_stays_in_the_delegate(check, ceil_mode):
    pool = nn.AvgPool2d(3, 2, 1, ceil_mode, count_include_pad=False)
    check(nn.Sequential(nn.Conv2d(4, 4, 1), pool, nn.Conv2d(4, 4, 1)), randn(1, 4, 9, 10))
