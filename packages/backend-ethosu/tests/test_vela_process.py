"""Whatever happens to Vela, the user's process lives, and can compile again."""

import sys

import pytest
import torch

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close
from lowerdeck_ethosu import vela_process

X = torch.linspace(-2, 2, 24).reshape(4, 6)


def assert_compiles():
    quantize = ld.Quantize("int8", [(X,)])
    program = ld.compile(as_module(torch.tanh), (X,), target="ethos-u55-128", quantize=quantize)
    assert_close(program.run(X), X.tanh(), 0.02)


@pytest.fixture
def vela_that(monkeypatch):
    """Puts an expression in the place of Vela's compiler, in each process that starts."""

    def replace(expression):
        start = f"from ethosu import regor; real = regor.compile; regor.compile = {expression}; "
        monkeypatch.setattr(vela_process, "_START", f"import os; {start}{vela_process._START}")
        monkeypatch.setattr(vela_process, "_shared", None)

    return replace


@pytest.mark.parametrize(
    "fault",
    [
        "os.kill(os.getpid(), 9)",
        pytest.param(
            "bytes(5 << 30) and real(*arguments)",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the limit."),
        ),
    ],
    ids=["dies", "wants_too_much_memory"],
)
def test_a_graph_that_vela_fails_on_is_refused_by_its_layer(vela_that, monkeypatch, fault):
    vela_that(f"lambda *arguments: {fault}")
    with pytest.raises(ld.UnsupportedError, match=r"`tanh` cannot be compiled(?s:.*)precision="):
        assert_compiles()
    monkeypatch.undo()
    assert_compiles()


def test_a_crash_after_earlier_graphs_is_tried_again_in_a_new_process(vela_that):
    only_once = "os._exit(1) if seen else seen.append(1) or real(*arguments)"
    vela_that(f"lambda *arguments, seen=[]: {only_once}")
    assert_compiles()
    assert_compiles()


def test_a_broken_installation_is_not_taken_for_a_refusal(vela_that):
    vela_that("lambda *_: __import__('a_missing_part')")
    with pytest.raises(Exception, match="a_missing_part") as failure:
        assert_compiles()
    assert not isinstance(failure.value, ld.UnsupportedError)


def test_what_vela_prints_reaches_neither_the_user_nor_the_replies(vela_that, capfd):
    vela_that("lambda *arguments: os.write(1, b'Warning') and real(*arguments)")
    assert_compiles()
    assert capfd.readouterr().out == ""
