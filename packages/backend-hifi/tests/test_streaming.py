"""A streaming convolution computes only the outputs that it keeps, and copies no history."""

import random

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing
from models.audio import streaming_tcn

pytestmark = pytest.mark.usefixtures("cc")

COPIES = ("concat", "transpose", "memmove", "pad")


def stream(model, shape, steps, **options):
    first, *later = ((randn(shape),) for _ in range(steps))
    return testing.check(model, *first, then=later, target="hifi4", **options)


def macs(program):
    return program.report.to_dict()["estimate"]["macs"]


def copies(program):
    return [name for name in program.report.kernel_calls if any(each in name for each in COPIES)]


class Streamed(nn.Module):
    """Gives a layer its history along `axis`, and keeps that up to date in one of several ways."""

    def __init__(self, layer, shape, axis, idiom="concat"):
        super().__init__()
        self.layer, self.axis, self.idiom = layer, axis, idiom
        self.register_buffer("history", randn(shape))

    def forward(self, x):
        history, axis, fresh = self.history, self.axis, x.shape[self.axis]
        kept = history.shape[axis] - fresh
        if self.idiom == "concat":
            window = torch.cat([history, x], axis)
            history.copy_(window.narrow(axis, fresh, kept + fresh))
            return self.layer(window)
        if self.idiom == "window":
            history.copy_(torch.cat([history.narrow(axis, fresh, kept), x], axis))
        else:
            if self.idiom == "roll":
                history.copy_(history.roll(-fresh, axis))
            else:
                history.narrow(axis, 0, kept).copy_(history.narrow(axis, fresh, kept).clone())
            history.narrow(axis, kept, fresh).copy_(x)
        return self.layer(history)


@pytest.mark.parametrize(
    ("scheme", "io"),
    [("int8", "int8"), *(pytest.param(x, None, marks=pytest.mark.long) for x in (None, "int8"))],
)
def test_a_stack_does_the_least_arithmetic_and_copies_nothing(scheme, io, self_test):
    steps = [(randn(1, 32, 1),) for _ in range(40)]
    quantize = scheme and ld.Quantize(scheme, steps, io=io)
    model = streaming_tcn(32, layers=4)
    program = testing.check(model, *steps[0], then=steps[1:], target="hifi4", quantize=quantize)
    assert macs(program) == 4 * 3 * 32 * 32
    assert not copies(program)
    assert {"ld_shift_in", "ld_advance"} <= program.report.kernel_calls.keys()
    assert program.verify(per_layer=bool(scheme)).ok
    assert self_test(program, sanitized=True) == 0
    program.reset()
    first = program.run(*steps[0])
    program.run(*steps[1])
    program.reset()
    assert torch.equal(program.run(*steps[0]), first)


@pytest.mark.parametrize("idiom", ["window", "roll", "assign"])
@pytest.mark.parametrize("dilation", [pytest.param(1, marks=pytest.mark.long), 8])
def test_every_way_to_keep_a_history(idiom, dilation):
    conv = nn.Conv1d(16, 4, 3, dilation=dilation)
    program = stream(Streamed(conv, (1, 16, 2 * dilation + 1), 2, idiom), (1, 16, 1), 20)
    assert macs(program) == conv.weight.numel()
    assert not copies(program)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 60))]
)
def test_random_streaming_convolutions(seed):
    draw = random.Random(seed)
    taps, dilation, stride = (
        draw.randint(2, 4),
        draw.choice([1, 2, 3, 8]),
        draw.choice([1, 1, 2, 3]),
    )
    groups, outputs, batch = draw.choice([1, 1, 2, 8]), draw.randint(1, 5), draw.choice([1, 1, 2])
    axis, others = draw.choice([(2, []), (2, [6]), (3, [6])])

    def along(time, other):
        return [*[other] * (axis - 2), time, *[other] * (len(others) + 2 - axis)]

    kind = nn.Conv2d if others else nn.Conv1d
    conv = kind(8, 8, along(taps, 3), along(stride, 1), along(0, 1), along(dilation, 1), groups)
    idiom, fresh = draw.choice(["concat", "concat", "window"]), outputs * stride
    length = (taps - 1) * dilation + (0 if idiom == "concat" else fresh)
    model = Streamed(conv, (batch, 8, *along(length, 6)), axis, idiom)
    quantize = [None, "int8", "int16x8"][seed % 3]
    program = stream(model, (batch, 8, *along(fresh, 6)), length // fresh + 6, quantize=quantize)
    assert macs(program) == conv.weight.numel() * batch * outputs * (6 if others else 1)


class Sliced(nn.Module):
    def __init__(self, layers, *slices):
        super().__init__()
        self.layers, self.slices = layers, slices

    def forward(self, x):
        y = self.layers(x)
        return [y[(..., *each)] for each in self.slices]


@pytest.mark.parametrize(
    ("kept", "count"),
    [([slice(-1, None)], 1), ([slice(-4)], 12), ([slice(1, None, 3)], 5), ([0], 1)],
    ids=["last", "causal", "strided", "first"],
)
def test_outputs_that_are_sliced_away_are_not_computed(kept, count):
    layers = nn.Sequential(nn.Conv1d(4, 6, 3, padding=4, dilation=2), nn.BatchNorm1d(6), nn.ReLU())
    assert macs(stream(Sliced(layers, kept), (1, 4, 12), 1)) == count * 6 * 3 * 4


def test_the_last_output_of_a_stack_needs_only_a_tree_of_outputs():
    convs = [nn.Conv1d(4, 4, 2, dilation=2**i) for i in range(4)]
    layers = nn.Sequential(*(each for conv in convs for each in (conv, nn.Tanh())))
    assert macs(stream(Sliced(layers, [-1]), (1, 4, 40), 1)) == (8 + 4 + 2 + 1) * 4 * 2 * 4


def test_a_slice_moves_through_a_gate():
    layers = nn.Sequential(nn.Conv1d(4, 8, 3, dilation=2), nn.GLU(1), nn.Conv1d(4, 2, 1))
    assert macs(stream(Sliced(layers, [-1]), (1, 4, 20), 1)) == 8 * 3 * 4 + 2 * 4


def test_several_slices_of_an_image_share_one_convolution():
    model = Sliced(
        nn.Conv2d(2, 4, 3, padding=1), [slice(2, 7, 4), slice(3)], [slice(4, 5), slice(1, 4)]
    )
    assert macs(stream(model, (1, 2, 9, 9), 1)) == 3 * 4 * 4 * 9 * 2


def test_a_history_that_is_also_returned_stays_right():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(16, 4, 2, dilation=16)
            self.register_buffer("first", randn(1, 16, 16))
            self.register_buffer("second", randn(1, 16, 16))

        def forward(self, x):
            old = self.second.clone()
            windows = torch.cat([self.first, x], 2), torch.cat([self.second, -x], 2)
            self.first.copy_(windows[0][..., 1:])
            self.second.copy_(windows[1][..., 1:])
            return *map(self.conv, windows), self.first.clone(), windows[0], old

    stream(Model(), (1, 16, 1), 20)
