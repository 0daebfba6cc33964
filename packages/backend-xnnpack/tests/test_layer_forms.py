"""Norms folded into layers, chains in stripes, merged groups and large linear layers."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck.verification import relative_error
from lowerdeck_xnnpack.speed import stripes


def trained(model):
    """Give a model's norms other parameters than ones and zeros."""
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm | nn.RMSNorm):
            for parameter in norm.parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)
    return model.eval()


def count(emitted_nodes, kind):
    return sum(each == kind for each, _ in emitted_nodes)


class Stream(nn.Module):
    """Blocks that each add a layer of the normalized stream to it."""

    def __init__(self, first, ending):
        super().__init__()
        self.first, self.ending, self.last = first, ending, nn.LayerNorm(24)
        self.token = nn.Parameter(torch.randn(1, 1, 24) + 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 24))
            for _ in range(3)
        )

    def forward(self, x):
        x = torch.cat([self.token, self.first(x)], 1)
        for block in self.blocks:
            x = x + block(x)
        return self.ending(self, x)


@pytest.mark.parametrize(
    ("first", "ending", "subtractions"),
    [
        (lambda: nn.Linear(24, 24), lambda model, x: model.last(x), 0),
        (lambda: nn.Linear(24, 24), lambda model, x: model.last(x[:, 1:]), 0),
        (nn.Identity, lambda model, x: model.last(x), 1),
        (lambda: nn.LayerNorm(24), lambda model, x: model.last(x), 2),
        (lambda: nn.Linear(24, 24), lambda model, x: (model.last(x), x), 4),
        (lambda: nn.Linear(24, 24), lambda model, x: model.last(x.tanh() * x), 4),
    ],
)
def test_stream_is_centered_only_if_norms_alone_read_it(
    check, emitted_nodes, first, ending, subtractions
):
    model, x = trained(Stream(first(), ending)), torch.randn(1, 20, 24) + 5
    check(model, x, tolerance=2e-6)
    assert count(emitted_nodes, "subtract") == subtractions


def test_folded_norms_are_as_accurate():
    model = trained(Stream(nn.Linear(24, 24), lambda model, x: model.last(x)))
    model.first.bias.data += 100
    x = torch.randn(1, 200, 24)
    results = [
        ld.compile(model, (x,), "xnnpack", options={"fold_norms": folds}).run(x)
        for folds in (True, False)
    ]
    exact = model.double()(x.double()).float()
    assert relative_error(results[0], exact) <= 1.2 * relative_error(results[1], exact)


def test_centered_stream_keeps_infinity_to_its_row():
    x = torch.randn(1, 20, 24)
    x[0, 3, 5] = math.inf
    model = trained(Stream(nn.Identity(), lambda model, x: model.last(x)))
    result = ld.compile(model, (x,), "xnnpack").run(x)
    assert torch.equal(result.isfinite(), model(x).isfinite())


class NormThen(nn.Module):
    def __init__(self, norm, layer, use):
        super().__init__()
        self.norm, self.layer, self.use = norm, layer, use

    def forward(self, x):
        return self.use(self.layer, self.norm(x))


def on_image(layer, x):
    return layer(x.permute(0, 3, 1, 2))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(
    ("layer", "use", "is_folded"),
    [
        (lambda: nn.Linear(6, 5), lambda layer, x: layer(x.transpose(1, 2)[:, 1:]), True),
        (lambda: nn.Conv2d(6, 5, 2, 2), on_image, True),
        (lambda: nn.Conv2d(6, 5, 2, padding=1), on_image, False),
        (lambda: nn.Linear(6, 5), lambda layer, x: layer(x.transpose(2, 3)), False),
        (lambda: nn.Linear(6, 6), lambda layer, x: layer(x) + x, False),
        (lambda: nn.Linear(6, 6), lambda layer, x: layer(layer(x).tanh()), False),
    ],
)
def test_scale_and_shift_fold_into_layers(check, emitted_nodes, norm, layer, use, is_folded):
    model = trained(NormThen(norm(6, eps=1e-5), layer(), use))
    before = [each.clone() for each in model.parameters()]
    check(model, torch.randn(1, 6, 6, 6))
    assert count(emitted_nodes, "multiply") == (1 if is_folded else 2)
    assert all(map(torch.equal, before, model.parameters()))


class Branches(nn.Module):
    """A wide tensor that a window, a pointwise layer and a skip connection all read."""

    def __init__(self, draw):
        super().__init__()
        window, gap = draw.choice([1, 3, 5]), draw.randint(1, 2)
        self.widen = nn.Conv2d(3, 24, draw.randint(1, 3), draw.randint(1, 2), draw.randint(0, 1))
        self.near = nn.Conv2d(24, 12, window, padding=window // 2 * gap, dilation=gap, groups=12)
        self.point, self.narrow = nn.Conv2d(24, 12, 1), nn.Conv2d(24, 2, 1, draw.randint(1, 2))
        self.pools, self.returns_both = draw.random() < 0.5, draw.random() < 0.5

    def forward(self, x):
        wide = F.silu(self.widen(x))
        joined = (torch.cat([self.near(wide), self.point(wide)], 1) + wide).relu()
        y = self.narrow(F.max_pool2d(joined, 2, ceil_mode=True) if self.pools else joined)
        return (y, wide) if self.returns_both else y


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(stripes, "_LARGE_BYTES", 1 << 13)
    monkeypatch.setattr(stripes, "_STRIPE_BYTES", 1 << 13)
    monkeypatch.setattr(stripes, "_MOST_ARITHMETIC", 3)


@pytest.mark.parametrize("seed", range(6))
def test_image_in_stripes(check_every_form, small_caches, seed):
    draw = random.Random(seed)
    x = torch.randn(draw.randint(1, 2), 3, draw.randint(40, 47), 14)
    assert len(check_every_form("stripes", Branches(draw).eval(), x)) > 1


def test_sequence_in_stripes(check_every_form, small_caches):
    layers = nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)
    assert len(check_every_form("stripes", nn.Sequential(*layers), torch.randn(1, 53, 8))) > 1


def test_large_linear(check_every_form):
    model = nn.Sequential(nn.Linear(300, 1300), nn.ReLU(), nn.Linear(1300, 300, bias=False))
    reports = check_every_form("linear", model, torch.randn(2, 9, 300))
    assert reports.keys() == {"plain", "blocks", "tail", "transposed", "indirect", "full_tile"}


def test_merged_groups(check_every_form):
    grouped = nn.Conv2d(24, 32, (3, 2), 2, 1, groups=8)
    model = nn.Sequential(nn.Conv2d(2, 16, 1), nn.ReLU(), nn.Conv2d(16, 24, 1), grouped, nn.ReLU())
    reports = check_every_form("groups", model, torch.randn(2, 2, 7, 6))
    assert list(reports) == ["apart", "merged-2", "merged-4"]


def test_groups_that_may_read_infinity_stay_apart(check, force_forms):
    force_forms(lambda site: site.forms[-1])
    x = torch.randn(1, 16, 4, 4)
    x[0, 0, 1, 1] = math.inf
    check(nn.Conv2d(16, 16, 1, groups=4), x)


class Fire(nn.Module):
    """Joins two branches by channels, and narrows the result."""

    def __init__(self, between):
        super().__init__()
        self.point, self.near = nn.Conv2d(3, 48, 1), nn.Conv2d(3, 32, 3, padding=1)
        self.rest = nn.Sequential(between, nn.Conv2d(80, 4, 1), nn.ReLU())

    def forward(self, x):
        return self.rest(torch.cat([self.point(x), self.near(x).relu()], 1))


@pytest.mark.parametrize("between", [nn.Identity(), nn.MaxPool2d(3, 2, 1)])
def test_readers_take_the_parts_of_a_large_concatenation(check, emitted_nodes, between):
    options = {"convolution_forms": False}
    check(Fire(between), torch.randn(1, 3, 60, 50), options=options)
    assert not count(emitted_nodes, "concat2")
    check(Fire(between), torch.randn(1, 3, 4, 4), options=options)
    assert count(emitted_nodes, "concat2")
