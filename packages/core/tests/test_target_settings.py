"""Options that go to a target, and the estimates that come back."""

from dataclasses import replace

import click
import pytest
import torch
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.backend import Estimate, LayerEstimate, Option
from lowerdeck.cli import main
from lowerdeck.hookspecs import hookimpl
from lowerdeck.passes import Pass

MODEL = nn.Sequential(nn.LayerNorm(4), nn.Tanh()).eval()


class Clocked:
    """A copy of the toy target on which each node takes the cycles that an option gives."""

    def __init__(self):
        latency = Option("latency", click.IntRange(min=1), "Cycles for each node.", default=2)
        self.target = replace(plugins.find_target("toy"), name="clocked", options=[latency])

    @hookimpl
    def register_targets(self):
        return [self.target]

    @hookimpl
    def register_lowerings(self, target):
        toy = plugins.find_target("toy")
        groups = plugins.manager().hook.register_lowerings(target=toy) if target != toy else []
        return [entry for group in groups for entry in group]

    @hookimpl
    def edit_pipeline(self, pipeline):
        pipeline.insert_after("serialize", Pass("estimate", self.estimate))

    def estimate(self, compilation):
        latency = compilation.options["latency"]
        (graph,) = compilation.module.graphs
        layers = [LayerEstimate(node.origin, [node.op.name.upper()], latency) for node in graph]
        estimate = Estimate("By a toy.", latency * len(layers), {"sram_bytes": 2000}, layers)
        compilation.artifact = replace(
            compilation.artifact, estimate=estimate, settings=compilation.options
        )


@pytest.fixture(autouse=True)
def _clocked(toy, install):
    install(Clocked())


def test_the_report_adds_up_the_steps_of_one_operator():
    report = ld.compile(MODEL, (randn(2, 4),), "clocked", options={"latency": 5}).report
    estimate = report.to_dict()["estimate"]
    norm, tanh = estimate["layers"]
    assert (tanh["op"], tanh["module"], tanh["kernels"], tanh["cycles"]) == (
        "tanh",
        "1",
        ["TANH"],
        5,
    )
    assert {"MEAN", "RSQRT"} < set(norm["kernels"])
    assert norm["cycles"] + 5 == estimate["cycles"]
    assert estimate["sram_bytes"] == 2000
    assert "By a toy." in str(report)
    assert "latency=5" in str(report)


def test_an_option_has_its_default():
    assert ld.compile(MODEL, (randn(2, 4),), "clocked").report.settings == {"latency": 2}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("clocked", {"speed": 1}, "no option `speed`. Its options are latency"),
        ("clocked", {"latency": 0}, "`latency` cannot be 0"),
        ("clocked", {"latency": [1]}, "`latency` cannot be"),
        ("toy", {"latency": 1}, "It has no options"),
    ],
)
def test_bad_options_are_refused(target, options, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        ld.compile(MODEL, (randn(2, 4),), target, options=options)


def test_options_on_the_command_line(tmp_path):
    torch.export.save(torch.export.export(MODEL, (randn(2, 4),)), tmp_path / "model.pt2")
    command = ["compile", str(tmp_path / "model.pt2"), "-t", "clocked", "-O"]
    assert "latency=7" in CliRunner().invoke(main, [*command, "latency=7"]).output
    assert CliRunner().invoke(main, [*command, "latency"]).exit_code == 2
    assert "| `latency` | `2` |" in CliRunner().invoke(main, ["ops", "-t", "clocked"]).output
