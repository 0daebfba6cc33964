"""MLPerf Tiny's five models, and image classifiers for phones.

Layers draw their weights as they are built, so the order of construction is part of each model.
"""

from itertools import pairwise

from torch import nn

from models.conv_blocks import (
    ChannelNorm,
    basic_block,
    classifier,
    conv,
    convnext_block,
    inverted_residual,
    separable,
)
from models.inputs import ModelAndInputs, floats

_IMAGENET_INPUT = floats((1, 3, 224, 224))


def ds_cnn() -> ModelAndInputs:
    stem = nn.Sequential(
        nn.Conv2d(1, 64, (10, 4), 2, (5, 1), bias=False), nn.BatchNorm2d(64), nn.ReLU()
    )
    blocks = [separable(64, 64) for _ in range(4)]
    return nn.Sequential(stem, *blocks, classifier(64, 12)), floats((1, 1, 49, 10))


def resnet8() -> ModelAndInputs:
    blocks = [basic_block(16, 16, 1), basic_block(16, 32, 2), basic_block(32, 64, 2)]
    return nn.Sequential(conv(3, 16), *blocks, classifier(64, 10)), floats((1, 3, 32, 32))


def wake_words() -> ModelAndInputs:
    widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
    stem = conv(3, 8, 3, 2)
    blocks = map(separable, widths, widths[1:], strides)
    return nn.Sequential(stem, *blocks, classifier(256, 2)), floats((1, 3, 96, 96))


def streaming_wake_word() -> ModelAndInputs:
    """Build the network that reads 30 frames of 40 features, as an image one pixel wide."""
    widths, windows = [40, 128, 128, 128, 32], [3, 5, 10, 15]
    layers = [
        nn.Sequential(nn.Conv2d(width, width, (window, 1), groups=width), conv(width, out_width, 1))
        for (width, out_width), window in zip(pairwise(widths), windows, strict=True)
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)), floats((1, 40, 30, 1))


def autoencoder() -> ModelAndInputs:
    widths = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128]
    layers = [
        nn.Sequential(nn.Linear(in_width, out_width), nn.BatchNorm1d(out_width), nn.ReLU())
        for in_width, out_width in pairwise(widths)
    ]
    return nn.Sequential(*layers, nn.Linear(128, 640)), floats((1, 640))


def resnet18() -> ModelAndInputs:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    strides = [1, 1, 2, 1, 2, 1, 2, 1]
    stem = [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    blocks = map(basic_block, widths, widths[1:], strides)
    return nn.Sequential(*stem, *blocks, classifier(512, 1000)), _IMAGENET_INPUT


def mobilenet_v2() -> ModelAndInputs:
    stages = [
        # expansion, output width, repeats, first stride
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    width = 32
    layers: list[nn.Module] = [conv(3, width, 3, 2, activation=nn.ReLU6)]
    for expansion, out_width, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            layers.append(
                inverted_residual(width, width * expansion, out_width, 3, stride, nn.ReLU6)
            )
            width = out_width
    head = [conv(width, 1280, 1, activation=nn.ReLU6), classifier(1280, 1000)]
    return nn.Sequential(*layers, *head), _IMAGENET_INPUT


def mobilenet_v3_small() -> ModelAndInputs:
    relu, swish = nn.ReLU, nn.Hardswish
    rows = [
        # input, middle and output width, kernel, stride, activation, squeeze-excite
        (16, 16, 16, 3, 2, relu, True),
        (16, 72, 24, 3, 2, relu, False),
        (24, 88, 24, 3, 1, relu, False),
        (24, 96, 40, 5, 2, swish, True),
        (40, 240, 40, 5, 1, swish, True),
        (40, 240, 40, 5, 1, swish, True),
        (40, 120, 48, 5, 1, swish, True),
        (48, 144, 48, 5, 1, swish, True),
        (48, 288, 96, 5, 2, swish, True),
        (96, 576, 96, 5, 1, swish, True),
        (96, 576, 96, 5, 1, swish, True),
    ]
    head = [
        conv(96, 576, 1, activation=swish),
        classifier(576, 1024),
        swish(),
        nn.Linear(1024, 1000),
    ]
    stem = conv(3, 16, 3, 2, activation=swish)
    blocks = [inverted_residual(*row) for row in rows]
    return nn.Sequential(stem, *blocks, *head), _IMAGENET_INPUT


def convnext() -> ModelAndInputs:
    widths, depths = [48, 96, 192], [2, 2, 2]
    layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 4), ChannelNorm(widths[0], eps=1e-6)]
    for previous, width, depth in zip([None, *widths], widths, depths, strict=False):
        if previous:
            layers += [ChannelNorm(previous, eps=1e-6), nn.Conv2d(previous, width, 2, 2)]
        layers += [convnext_block(width) for _ in range(depth)]
    model = nn.Sequential(*layers, classifier(widths[-1], 1000))
    # A trained norm's scales and shifts are not the ones and zeros that it starts with.
    for norm in (each for each in model.modules() if isinstance(each, ChannelNorm)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.5, 0.5)
    return model, _IMAGENET_INPUT
