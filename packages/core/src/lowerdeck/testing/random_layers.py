"""Steps for random networks: the layers of real models, in the variants that targets fuse."""

import math
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.testing.random_views import Step

MOST_ELEMENTS = 20_000
RETURNS_EVERY_BRANCH = True
WRITES_IN_PLACE = False
_WIDTHS = (1, 3, 4, 8, 16, 32, 33)


def draw_shape(rng: random.Random) -> list[int]:
    """Draw the shape of a batch of images, or sometimes of sequences."""
    batch, channels = rng.choice([1, 1, 2]), rng.choice(_WIDTHS)
    extents = [rng.choice([1, 4, 7, 8, 13, 16]) for _ in range(rng.choice([1, 2, 2]))]
    return [batch, channels, *extents]


def _weights(*shape: int) -> Tensor:
    """Draw a layer's weights, scaled so that its results are as large as its inputs."""
    return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))


def _per_axis(rng: random.Random, x: Tensor, choices: list[int]) -> list[int]:
    count = x.dim() - 2
    return [rng.choice(choices)] * count if rng.random() < 0.7 else rng.choices(choices, k=count)


def _convolution(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    channels = x.shape[1]
    groups = rng.choice([1, 1, 1, channels, math.gcd(channels, 2)])
    outputs = rng.choice([channels, groups * (rng.choice(_WIDTHS) if groups <= 2 else 2)])
    window, stride = _per_axis(rng, x, [1, 1, 2, 3, 3, 5]), _per_axis(rng, x, [1, 1, 1, 2, 3])
    dilation, is_transposed = _per_axis(rng, x, [1, 1, 1, 2]), rng.random() < 0.15
    padding = [rng.choice([0, size // 2, size // 2]) for size in window]
    extension = [rng.randrange(step) if is_transposed else 0 for step in stride]
    sides = (channels, outputs // groups) if is_transposed else (outputs, channels // groups)
    filters, bias = _weights(*sides, *window), rng.choice([None, torch.randn(outputs) / 2])
    return lambda x, _: torch.convolution(
        x, filters, bias, stride, padding, dilation, is_transposed, extension, groups
    )


def _resampling(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    window, stride = _per_axis(rng, x, [2, 3]), _per_axis(rng, x, [1, 2])
    padding, sizes = _per_axis(rng, x, [0, 1]), _per_axis(rng, x, [1, 2, 5, 8])
    rounds_up, counts_padding, aligns = (rng.random() < 0.3 for _ in range(3))
    largest, average, adaptive = (
        getattr(F, f"{name}_pool{x.dim() - 2}d") for name in ("max", "avg", "adaptive_avg")
    )
    smooth, axes = "linear" if x.dim() == 3 else "bilinear", list(range(2, x.dim()))
    return rng.choice(
        [
            lambda x, _: largest(x, window, stride, padding, ceil_mode=rounds_up),
            lambda x, _: average(x, window, stride, padding, rounds_up, counts_padding),
            lambda x, _: adaptive(x, sizes),
            lambda x, _: x.mean(axes, keepdim=True),
            lambda x, _: F.interpolate(x, scale_factor=2.0),
            lambda x, _: F.interpolate(x, sizes, mode=smooth, align_corners=aligns),
            lambda x, _: F.interpolate(x, scale_factor=2.0, mode=smooth, align_corners=aligns),
        ]
    )


def _activation(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    slopes = torch.rand(x.shape[1])
    functions: list[Callable[[Tensor], Tensor]] = [
        *(F.relu, F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu),
        *(F.gelu, F.silu, torch.sigmoid, torch.tanh, torch.abs, torch.neg),
        lambda x: F.hardtanh(x, 0.25, 1.5),
        lambda x: F.prelu(x, slopes),
    ]
    function = rng.choice(functions)
    return lambda x, _: function(x)


def _norm(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    channels, last = x.shape[1], x.shape[-1]
    scale, shift, mean = (torch.randn(channels) for _ in range(3))
    variance, gain = torch.rand(channels) + 0.5, torch.randn(last)
    by_channel = (channels, *[1] * (x.dim() - 2))
    # A row may be constant. With a smaller epsilon, its norm would be only amplified rounding
    # error.
    epsilon = 0.1
    return rng.choice(
        [
            lambda x, _: F.batch_norm(x, mean, variance, scale, shift),
            lambda x, _: x * scale.view(by_channel),
            lambda x, _: x + shift.view(by_channel),
            lambda x, _: F.layer_norm(x, [last], gain, eps=epsilon),
            lambda x, _: F.rms_norm(x, [last], gain, eps=epsilon),
            lambda x, _: F.group_norm(x, math.gcd(channels, 4), scale, shift, eps=epsilon),
        ]
    )


def _movement(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    axis = rng.randrange(1, x.dim())
    start = rng.randrange(x.shape[axis])
    length = rng.randint(1, x.shape[axis] - start)
    margins = rng.choices([0, 1, 1, 2], k=2 * (x.dim() - 2))
    mode = rng.choice(["reflect", "replicate"])
    return rng.choice(
        [
            lambda x, _: F.pad(x, margins),
            lambda x, _: F.pad(x, margins, value=-1.0),
            lambda x, _: F.pad(x, margins, mode),
            lambda x, _: x.narrow(axis, start, length),
            lambda x, _: x.transpose(1, -1),
            lambda x, _: x.flatten(2) if x.dim() == 4 else x.unsqueeze(2),
            lambda x, _: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
            lambda x, _: F.pixel_shuffle(x, 2),
            lambda x, _: F.pixel_unshuffle(x, 2),
        ]
    )


def _join(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    axis = rng.choice([1, 1, x.dim() - 1])
    return rng.choice(
        [
            lambda x, y: x + y,
            lambda x, y: x - y,
            lambda x, y: x * y.sigmoid(),
            lambda x, y: torch.cat([x, y], axis),
        ]
    )


def _product(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    outputs, is_causal = rng.choice(_WIDTHS), rng.random() < 0.5
    dense, across = _weights(outputs, x.shape[-1]), _weights(outputs, x.shape[1])
    bias = rng.choice([None, torch.randn(outputs) / 2])
    return rng.choice(
        [
            lambda x, _: F.linear(x, dense, bias),
            lambda x, _: F.linear(x.movedim(1, -1), across, bias).movedim(-1, 1),
            lambda x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, is_causal=is_causal),
        ]
    )


RECIPES = (
    *[_convolution] * 3,
    *[_join] * 3,
    *[_activation] * 2,
    _resampling,
    _norm,
    _movement,
    _product,
)
