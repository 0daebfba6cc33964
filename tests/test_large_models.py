"""Models far larger than real ones still compile, and are right."""

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import assert_close

pytestmark = pytest.mark.long


class Deep(nn.Module):
    """A model with five operators in each round, and a long skip connection into each."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds, self.layers = rounds, nn.ModuleList(nn.Linear(8, 8) for _ in range(7))

    def forward(self, x):
        history = [x]
        for index in range(self.rounds):
            mixed = self.layers[index % 7](history[-1]).tanh()
            history.append((mixed + history[index // 2]).flip(1) * 0.5)
        return history[-1]


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    model, x = Deep(4000).eval().requires_grad_(False), randn(2, 8)
    exported = torch.export.export(model, (x,))
    assert len(exported.graph.nodes) > 20_000
    return exported, x, model(x)


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_20000_operators(deep, target):
    exported, x, expected = deep
    assert_close(ld.compile(exported, target=target).run(x), expected)


def test_more_than_2_gib_of_weights(tmp_path, load_in_runtime):
    layers = [nn.Sequential(nn.Linear(8192, 8192), nn.Tanh()) for _ in range(9)]
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), randn(1, 8192)
    with pytest.raises(ld.UnsupportedError, match="at most 2 GiB"):
        ld.compile(model, (x,), "tosa")
    path = tmp_path / "large.pte"
    ld.compile(model, (x,), "xnnpack").save(path)
    assert path.stat().st_size > 2**31
    assert_close(load_in_runtime(path)(x), model(x))
    path.unlink()
