"""Rotary embeddings and RMS norms, as language models spell them out."""

import math

import pytest
import torch
from torch import nn, randn

from lowerdeck import testing


def kernels_of(model, *inputs, **settings):
    """Check a model on the runtime, and return the kernels that each of its operators runs."""
    program = testing.check(model, *inputs, target="xnnpack", **settings)
    return [(layer.op, name) for layer in program.profile().layers for name in layer.kernels]


def rotated(x, angles):
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()


@pytest.mark.parametrize("is_on", [True, False])
def test_a_rotary_embedding_negates_only_its_table(is_on):
    def model(query, key, angles):
        return rotated(query, angles) * 0.3, rotated(key, angles)

    inputs = randn(1, 6, 5, 16), randn(1, 2, 5, 16), randn(5, 16)
    inputs[0][0, 1, 2, 3], inputs[1][0, 0, 0, 9] = math.inf, math.nan
    kernels = kernels_of(model, *inputs, options={"rotary": is_on})
    assert any(name == "Negate" for _, name in kernels) != is_on


class SpelledNorm(nn.Linear):
    def forward(self, x):
        return super().forward(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize("scheme", [None, "dynamic-int8"])
def test_the_root_of_a_spelled_out_rms_norm_is_one_node(scheme):
    x = randn(4, 64) * torch.tensor([[0.0], [1e-4], [1.0], [1e17]])
    kernels = kernels_of(SpelledNorm(64, 32), x, quantize=scheme)
    assert [name for op, name in kernels if op == "rsqrt"] == ["Reciprocal Square Root"]
