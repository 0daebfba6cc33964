"""The report starts with the fallbacks that carry work, and only counts integer bookkeeping."""

import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, ids):
        mask = (ids != 0) & (ids.cumsum(0) % 3 == 1)
        x = self.layer(x + x[:1].round()) * mask[:, None].float()
        return x.cumsum(1)


def test_work_comes_first_and_bookkeeping_is_counted():
    report = ld.compile(Masked(), (torch.randn(8, 32), torch.arange(8)), "xnnpack").report
    lines = str(report).splitlines()
    assert "are not on xnnpack" in lines[1]
    listed = lines[2 : lines.index("Inputs and outputs:")]
    entries = [line.split()[0] for line in listed if not line.startswith("    ")]
    assert entries == ["cumsum", "round", "Integer"]
    assert "x.cumsum(1)" in listed[0]
    assert "1 cumsum" in listed[-2]

    stored = report.to_dict()["fallbacks"]
    assert len(stored) == len(report.fallbacks) > 5
    keys = {"op", "source", "reasons", "module", "code", "part_of", "kernels", "advice"}
    assert all(set(entry) == keys for entry in stored)


def test_large_integer_work_is_listed():
    model = as_module(lambda x, counts: (x.tanh(), counts.cumsum(0)))
    report = ld.compile(model, (torch.randn(8), torch.arange(10_000)), "xnnpack").report
    assert "Runs on the CPU as aten::cumsum.out" in str(report)
    assert "bookkeeping" not in str(report)


def test_an_integer_model_lists_its_operators():
    report = ld.compile(as_module(lambda x: x.cumsum(0)), (torch.arange(4),), "xnnpack").report
    assert "Runs on the CPU as aten::cumsum.out" in str(report)
