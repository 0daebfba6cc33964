"""Every hook, used as an outside plugin would use it."""

import click
import pytest
import torch
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.backend import lowering, support_rule
from lowerdeck.cli import main
from lowerdeck.errors import InvalidGraphError
from lowerdeck.frontend import Converter
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import ops
from lowerdeck.passes import Pass
from lowerdeck.testing import as_module, check


@torch.library.custom_op("lowerdeck_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


@support_rule
def short(node):
    """The input has at most 4 elements."""
    count = node.inputs[0].type.max_elements
    return None if count <= 4 else f"it has {count}"


class Extension:
    @hookimpl
    def register_lowerings(self, target):
        return [lowering(ops.exp, rules=[short])(print)] if target.name == "toy" else []

    @hookimpl
    def register_operators(self):
        return {"lowerdeck_tests::triple": Converter(lambda b, x: b.mul(x, 3))}

    @hookimpl
    def register_commands(self):
        return [click.Command("greet", callback=lambda: click.echo("hello"))]


def test_shared_decompositions_let_a_small_target_run_layer_norm(toy):
    check(nn.LayerNorm(5), randn(2, 5), target="toy")


def test_a_decomposition_is_undone_when_its_parts_are_refused(toy):
    with pytest.raises(ld.UnsupportedError, match="toy has no `log_softmax`"):
        ld.compile(nn.LogSoftmax(-1), (randn(5),), target="toy")


def test_one_rule_gives_the_check_the_message_and_the_manual(toy, install):
    install(Extension())
    check(torch.exp, randn(4), target="toy")
    with pytest.raises(ld.UnsupportedError, match="the input has at most 4 elements, but it has 5"):
        ld.compile(as_module(torch.exp), (randn(5),), target="toy")
    page = CliRunner().invoke(main, ["ops", "--target", "toy"]).output
    assert "| `exp` | Exponential. | The input has at most 4 elements. |" in page


def test_a_custom_operator_needs_its_converter(toy, install):
    with pytest.raises(ld.UnsupportedError, match=r"lowerdeck_tests\.triple"):
        ld.compile(as_module(triple), (randn(3),), target="toy")
    install(Extension())
    check(lambda x: triple(x), randn(3), target="toy")


def test_a_plugin_adds_a_command(install):
    install(Extension())
    assert CliRunner().invoke(main, ["greet"]).output == "hello\n"


def test_a_plugin_pass_is_timed_dumped_and_checked(toy, install, tmp_path):
    def vandalize(compilation):
        (graph,) = compilation.module.graphs
        graph.inputs.clear()

    class Editor:
        def __init__(self, run):
            self.run = run

        @hookimpl
        def edit_pipeline(self, pipeline):
            pipeline.insert_after("simplify", Pass(self.run.__name__, self.run))

    install(Editor(repr))
    report = ld.compile(nn.Tanh(), (randn(3),), target="toy", dump_to=tmp_path).report
    assert list(report.pass_seconds)[:3] == ["import", "simplify", "repr"]
    assert "tanh(%input)" in (tmp_path / "02-repr.txt").read_text()
    install(Editor(vandalize))
    with pytest.raises(InvalidGraphError, match="After the pass `vandalize`"):
        ld.compile(nn.Tanh(), (randn(3),), target="toy")
