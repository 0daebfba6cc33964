"""Whatever happens to Vela, the user's process lives, and can compile again."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowerdeck as ld
from lowerdeck import worker
from lowerdeck.testing import as_module, assert_close

X = torch.linspace(-2, 2, 24).reshape(4, 6)


def assert_compiles(**options):
    quantize = ld.Quantize("int8", [(X,)])
    program = ld.compile(
        as_module(torch.tanh), (X,), "ethos-u55-128", quantize=quantize, options=options
    )
    assert_close(program.run(X), X.tanh(), 0.02)


@pytest.fixture
def vela_that(monkeypatch):
    """Return a function that replaces Vela's compiler by a Python expression in new processes."""

    def replace(expression):
        start = f"from ethosu import regor; real = regor.compile; regor.compile = {expression}; "
        monkeypatch.setattr(worker, "_START", f"import os, time; {start}{worker._START}")
        monkeypatch.setitem(worker._shared, "Vela", None)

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
def test_a_graph_that_vela_fails_on_is_refused_with_its_layers_name(vela_that, monkeypatch, fault):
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


def test_a_vela_that_never_ends_is_stopped(vela_that, monkeypatch):
    vela_that("lambda *_: sum(range(1 << 62))")
    with pytest.raises(ld.LowerdeckError, match=r"time limit of 0.1 s.*vela_time_limit"):
        assert_compiles(vela_time_limit=0.1)
    assert not worker._shared["Vela"].is_alive
    monkeypatch.undo()
    assert_compiles()


def test_a_vela_that_hangs_idle_is_stopped(vela_that):
    vela_that("lambda *_: time.sleep(1000)")
    with pytest.raises(ld.LowerdeckError, match="time limit"):
        assert_compiles(vela_time_limit=0.01)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no timer for processor time.")
def test_the_time_limit_counts_only_processor_time(vela_that):
    vela_that(
        "lambda *arguments, naps=[0.6]: time.sleep(sum(naps)) or naps.clear() or real(*arguments)"
    )
    assert_compiles(vela_time_limit=0.5)


@pytest.fixture
def compile_exported():
    exported, quantize = (
        torch.export.export(as_module(torch.tanh), (X,)),
        ld.Quantize("int8", [(X,)]),
    )
    return lambda *_: ld.compile(exported, target="ethos-u55-128", quantize=quantize)


def test_vela_serves_several_threads_and_outlives_them(compile_exported, monkeypatch):
    monkeypatch.setitem(worker._shared, "Vela", None)
    with ThreadPoolExecutor(3) as threads:
        programs = list(threads.map(compile_exported, range(3)))
    process = worker._shared["Vela"]
    for program in [*programs, compile_exported()]:
        assert_close(program.run(X), X.tanh(), 0.02)
    assert worker._shared["Vela"] is process


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere torch does not survive a fork.")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_during_a_run_of_vela_gets_its_own(compile_exported):
    compile_exported()
    process = worker._shared["Vela"]
    with process._lock:
        if not (fork := os.fork()):
            try:
                signal.alarm(120)
                torch.set_num_threads(1)
                compile_exported()
                os._exit(worker._shared["Vela"] is process)
            finally:
                os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    compile_exported()
    assert worker._shared["Vela"] is process
