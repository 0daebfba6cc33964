"""Convolutions of one input that are added up become one convolution, on the CPU targets."""

import math
import random

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.testing import check
from models import zoo
from models.conv_blocks import conv
from models.inputs import floats

FINITE = {"assume_finite": True}


class Branches(nn.Module):
    def __init__(self, *branches, combine=lambda *ys: sum(ys[1:], ys[0]).relu()):
        super().__init__()
        self.branches, self.combine = nn.ModuleList(branches), combine

    def forward(self, x):
        return self.combine(*(branch(x) for branch in self.branches))


def layers_of(program):
    """Return how many convolutions a `.tflite` has, and how many elementwise operators."""
    calls = program.report.kernel_calls
    kinds = ("CONV_2D", "DEPTHWISE_CONV_2D"), ("ADD", "SUB", "MUL")
    return tuple(sum(calls.get(name, 0) for name in kind) for kind in kinds)


def trained(model, shape):
    return zoo.build(lambda: (model, floats(shape)))[0]


def rep_vgg_block(inputs, outputs, stride, groups=1):
    branches = [conv(inputs, outputs, size, stride, groups, nn.Identity) for size in (1, 3, 3)]
    return Branches(*[nn.BatchNorm2d(inputs)] * (stride == 1), *branches)


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_each_block_becomes_one_convolution(target):
    blocks = rep_vgg_block(3, 8, 2), rep_vgg_block(8, 8, 1), rep_vgg_block(8, 8, 1, groups=8)
    model, x = (
        trained(nn.Sequential(conv(3, 16), conv(16, 3), *blocks), (1, 3, 12, 12)),
        randn(1, 3, 12, 12),
    )
    assert layers_of(check(model, x, target=target)) == (2 + 3, 0)
    assert layers_of(check(model, x, target=target, options={"merge_branches": False}))[0] == 2 + 9


def test_xnnpack_stores_one_filter():
    model, x = trained(rep_vgg_block(32, 32, 1), (1, 32, 6, 6)), randn(1, 32, 6, 6)
    sizes = [
        check(
            model, x, target="xnnpack", options=FINITE | {"merge_branches": merges}
        ).report.file_bytes
        for merges in (True, False)
    ]
    assert sizes[0] < 0.55 * sizes[1]


def test_differences_and_scales_merge_and_other_terms_stay():
    scale = randn(8, 1, 1)
    branches = nn.Identity(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.Tanh()
    model = Branches(*branches, combine=lambda x, y, z, t: (t - scale * (y - z) - x).relu())
    model = trained(nn.Sequential(conv(8, 16), conv(16, 8), model), (2, 8, 7, 9))
    assert layers_of(check(model, randn(2, 8, 7, 9), target="litert")) == (3, 1)


@pytest.mark.parametrize("seed", range(16))
def test_any_windows_give_pytorchs_results(seed):
    draw = random.Random(seed)
    stride, groups = draw.choice([1, 1, 2]), draw.choice([1, 2, 4])

    def branch():
        window, dilation = (
            [draw.choice(each) for _ in range(2)] for each in ([1, 3, 5], [1, 1, 2])
        )
        padding = [taps // 2 * gap for taps, gap in zip(window, dilation, strict=True)]
        return nn.Conv2d(4, 4, window, stride, padding, dilation, draw.choice([groups, groups, 1]))

    branches = [branch() for _ in range(3)] + [nn.Identity()] * (stride == 1)
    draw.shuffle(branches)
    model = Branches(*branches, combine=lambda a, b, *rest: a - (2 * b - sum(rest))).eval()
    sizes = {"dynamic_shapes": [{0: Dim("n", max=4)}], "then": [[randn(3, 4, 9, 8)]]}
    check(model, randn(2, 4, 9, 8), target="xnnpack", options=FINITE, **(sizes if seed % 2 else {}))


def test_causal_and_centred_windows_of_one_axis():
    causal = nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(4, 4, 3))
    block = Branches(causal, nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 1))
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 3), block).eval()
    assert layers_of(check(model, randn(1, 4, 11), target="litert")) == (2 + 2, 1)


def test_a_branch_that_is_also_returned_stays():
    branches = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
    block = Branches(*branches, combine=lambda a, b: ((a + b).relu(), b))
    model = nn.Sequential(conv(4, 16), conv(16, 4), block).eval()
    assert layers_of(check(model, randn(1, 4, 6, 6), target="litert")) == (2 + 2, 1)


def test_branches_that_may_read_an_infinity_stay_apart_before_a_clamp_too():
    model = Branches(nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)).eval()
    assert layers_of(check(model, randn(1, 4, 6, 6), target="litert")) == (2, 1)


def test_branches_that_cancel_an_infinity_still_give_nan():
    branches = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
    model, x = Branches(*branches, combine=torch.add).eval(), randn(1, 4, 6, 6)
    branches[1].weight.data = -branches[0].weight.data[..., 1:2, 1:2] / 2
    program = ld.compile(model, (x,), "xnnpack")
    x[0, 1, 2, 3] = math.inf
    assert model(x).isnan().any()
    torch.testing.assert_close(program.run(x), model(x), equal_nan=True)


def test_a_quantized_model_keeps_its_branches():
    layers = conv(8, 16), conv(16, 8), rep_vgg_block(8, 8, 1)
    model, x = trained(nn.Sequential(*layers), (1, 8, 6, 6)), randn(1, 8, 6, 6)
    assert layers_of(check(model, x, target="litert", quantize="int8"))[0] == 2 + 3
