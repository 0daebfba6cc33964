"""Resizing a `uint8` image gives exactly the same bytes as PyTorch."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from lowerdeck.ir import run_graph


def image(height, width, channels=3):
    return torch.randint(256, (1, channels, height, width), dtype=torch.uint8)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_static_sizes(imported, mode, antialias):
    rng = random.Random(0)
    for _ in range(10):
        x = image(rng.randint(4, 40), rng.randint(4, 40), rng.choice([1, 3, 5]))
        sizings = [
            {"size": (rng.randint(2, 50), rng.randint(1, 50))},
            {"scale_factor": rng.choice([0.5, 0.7, 1.5, 2.0])},
        ]
        options = rng.choice(sizings) | {"align_corners": rng.random() < 0.3}
        resize = functools.partial(F.interpolate, mode=mode, antialias=antialias, **options)
        assert run_graph(imported(resize, x), [x])[0].equal(resize(x)), (x.shape, options)


@pytest.mark.parametrize(
    "options", [{"size": (7, 9)}, {"size": (7, 9), "align_corners": True}, {"scale_factor": 2.0}]
)
def test_dynamic_sizes(imported, options):
    resize = functools.partial(F.interpolate, mode="bilinear", **options)
    axes = {2: Dim.AUTO(max=64), 3: Dim.AUTO(max=64)}
    graph = imported(resize, image(12, 20), dynamic_shapes=((axes,),))
    for x in (image(12, 20), image(7, 9), image(3, 64), image(14, 5), image(33, 31)):
        assert run_graph(graph, [x])[0].equal(resize(x)), x.shape
