"""Long graphs are padded for Vela, so that it keeps its first memory allocation."""

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck_ethosu.simulator.memory import SCRATCH
from lowerdeck_ethosu.vela import allocation, driver, region_graph

NPUS = ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"]


class History(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.fixture(autouse=True)
def _no_graph_has_few_operations(monkeypatch):
    monkeypatch.setattr(region_graph, "_FEW_OPERATIONS", 0)


@pytest.fixture
def results(monkeypatch):
    """Return a list that collects each result of Vela's, before the padding is removed."""
    found, compile_tosa = [], driver.compile_tosa

    def keep(*arguments, **options):
        found.append(compile_tosa(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(driver, "compile_tosa", keep)
    return found


@pytest.mark.parametrize("npu", NPUS)
def test_allocation_padding_leaves_nothing_in_the_file(check, monkeypatch, npu):
    model, x = History(nn.LSTM(8, 16)), torch.randn(3, 1, 8)

    def estimate():
        return check(model, x, target=npu, quantize="int8").report.to_dict()["estimate"]

    plain = estimate()
    monkeypatch.setattr(region_graph, "_MANY_NODES", 0)
    monkeypatch.setattr(region_graph, "packs_at_once", lambda *_: False)
    padded = estimate()
    assert padded["cycles"] <= plain["cycles"]
    assert padded["flash_bytes"] == pytest.approx(plain["flash_bytes"], rel=0.02)
    assert padded["sram_bytes"] <= plain["sram_bytes"] + 256
    assert {each["op"] for each in padded["layers"]} == {each["op"] for each in plain["layers"]}


@pytest.mark.parametrize("npu", NPUS)
def test_velas_first_allocation_needs_no_search(check, results, npu):
    """Vela searches for a better allocation only while its first one exceeds the peak."""
    check(History(nn.GRU(8, 16)), torch.randn(14, 1, 8), target=npu, quantize="int8")
    placed = [each for each in results if each.schedule.reuses_memory]
    assert placed
    for each in placed:
        assert each.scratch_bytes == allocation.peak_bytes(each.placements, SCRATCH)
        assert allocation.packs_at_once(each.placements, SCRATCH)


@pytest.mark.parametrize(
    "build",
    [lambda: History(nn.RNN(8, 16)), lambda: nn.LSTM(8, 16)],
    ids=["history", "history and final states"],
)
def test_the_steps_of_a_loop_do_not_wait_in_memory(check, results, target, build):
    """Vela's time grows with the cube of the number of tensors that are alive at once."""
    check(build(), torch.randn(70, 1, 8), target=target, quantize="int8")
    in_scratch = [each for each in results[-1].placements if each.region == SCRATCH]
    alive = (
        sum(each.first_step <= born.first_step <= each.last_step for each in in_scratch)
        for born in in_scratch
    )
    assert max(alive) < 16


def test_a_long_graph_may_exceed_the_cache():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(20)))
    x = (torch.randn(1, 500, 16),)
    program = ld.compile(model.eval(), x, "ethos-u65-256", quantize=ld.Quantize("int8", [x]))
    assert 0 < program.report.to_dict()["estimate"]["sram_bytes"] <= 384 << 10
