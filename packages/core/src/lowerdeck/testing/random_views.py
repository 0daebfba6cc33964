"""Steps for small random models with many views, in-place writes and broadcasts."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[Tensor, Tensor], Tensor]

MOST_ELEMENTS = 2000
RETURNS_EVERY_BRANCH = False
WRITES_IN_PLACE = True


def draw_shape(rng: random.Random) -> list[int]:
    return [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]


def _view(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    start, step, order = (
        rng.randrange(x.shape[axis]),
        rng.randint(1, 2),
        rng.sample(range(x.dim()), x.dim()),
    )
    return rng.choice(
        [
            lambda x, _: x.permute(order),
            lambda x, _: x.transpose(axis, other),
            lambda x, _: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda x, _: x.select(axis, start),
            lambda x, _: x.unsqueeze(axis),
            lambda x, _: x.unsqueeze(0).expand(2, *x.shape),
            lambda x, _: x.flatten(min(axis, other), max(axis, other)),
            lambda x, _: x.reshape(x.shape[::-1]),
            lambda x, _: x.unflatten(axis, (2, -1)),
            lambda x, _: x.chunk(2, axis)[-1],
            lambda x, _: x.diagonal(0, axis, other),
            lambda x, _: x.unfold(axis, 2, 2),
            lambda x, _: x.contiguous(),
            lambda x, _: x.to(torch.float32),
            lambda x, _: x.detach(),
        ]
    )


def _write(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    if 0 in x.stride():
        raise ValueError("PyTorch leaves a write to repeated elements undefined.")
    axis, number = rng.randrange(x.dim()), rng.uniform(-1, 1)
    index = torch.tensor([rng.randrange(x.shape[axis])])
    return rng.choice(
        [
            lambda x, _: x.add_(number),
            lambda x, _: x.tanh_(),
            lambda x, _: x.fill_(number),
            lambda x, y: x.mul_(y.sigmoid()),
            lambda x, y: x.copy_(y.cos()),
            lambda x, y: x.sub_(y.mean()),
            lambda x, _: x.index_copy_(axis, index, x.mean(axis, keepdim=True)),
        ]
    )


def _arithmetic(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    axis, number = rng.randrange(x.dim()), rng.uniform(0.5, 2)
    weights = torch.randn([rng.choice([1, size]) for size in x.shape])
    return rng.choice(
        [
            lambda x, y: x + y,
            lambda x, y: x * y.tanh(),
            lambda x, y: torch.maximum(x, y),
            lambda x, y: x / (y * y + 1),
            lambda x, y: torch.cat([x, y, x], axis),
            lambda x, _: x * weights + number,
            lambda x, _: x.clamp(-number, number),
            lambda x, _: x.relu(),
            lambda x, _: x.clone(),
            lambda x, _: x.sum(axis),
            lambda x, _: x - x.amax(axis, keepdim=True),
            lambda x, _: x.softmax(axis),
            lambda x, _: x.cumsum(axis),
            lambda x, _: x.flip(axis),
            lambda x, _: F.pad(x, (1, 0) * (x.dim() - axis)),
        ]
    )


def _layer(rng: random.Random, x: Tensor, _: Tensor) -> Step:
    outputs, channels = rng.randint(1, 4), x.shape[min(1, x.dim() - 1)]
    dense, bias = torch.randn(outputs, x.shape[-1]) / 2, torch.randn(outputs)
    filters = torch.randn(outputs, channels, 3, 3) / 4
    mean, variance = torch.randn(channels), torch.rand(channels) + 0.5
    return rng.choice(
        [
            lambda x, _: F.linear(x, dense, bias),
            lambda x, _: F.conv2d(x, filters, bias, padding=1),
            lambda x, _: F.conv1d(x, filters[:, :, 0], padding=1),
            lambda x, _: F.batch_norm(x, mean, variance),
            lambda x, _: F.max_pool2d(x, 2, padding=1),
            lambda x, y: x.tanh() @ y.tanh().mT,
        ]
    )


RECIPES = (_view, _view, _write, _arithmetic, _arithmetic, _layer)
