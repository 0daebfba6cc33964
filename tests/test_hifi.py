"""Whole models on HiFi: the C folder, built for the host with the stand-ins, against PyTorch."""

import json

import numpy as np
import pytest
import torch

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models.cases import CASES
from tests.subjects import INT8_ERRORS, Subject

CNNS = ["ds_cnn", "resnet8", "wake_words"]
MODELS = [*CNNS, "autoencoder", "lstm", "rnnt", "baby_llama"]
ARENA_BYTES = {
    "autoencoder": 1_000,
    "ds_cnn": 16_500,
    "resnet8": 50_000,
    "wake_words": 56_000,
    "baby_llama": 150_000,
}


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")


@pytest.fixture(scope="module", params=MODELS)
def subject(request):
    return Subject(request.param)


def checked_report(subject, tolerance, scheme=None, io=None):
    program = subject.compile("hifi4", scheme, io)
    subject.check(program, tolerance)
    estimate = program.report.to_dict()["estimate"]
    assert estimate["nnlib_macs"] >= 0.99 * estimate["macs"]
    return program.report


def calls_of(report, word):
    return sum(count for name, count in report.kernel_calls.items() if word in name)


def test_float(subject):
    checked_report(subject, 1e-4)


def test_int8(subject):
    report = checked_report(subject, INT8_ERRORS[subject.name], "int8")
    if subject.name in CNNS:
        assert calls_of(report, "transpose") <= 1
        assert calls_of(report, "quantize") <= 2
        assert calls_of(report, "activation") == calls_of(report, "clamp") == 0


def test_int8_with_integer_io(subject):
    report = checked_report(subject, INT8_ERRORS[subject.name], "int8", "int8")
    assert calls_of(report, "f32") == 0
    assert report.memory.arena_bytes <= ARENA_BYTES.get(subject.name, float("inf"))


@pytest.mark.parametrize(("scheme", "tolerance"), [("uint8", 0.04), ("int16x8", 0.03)])
@pytest.mark.parametrize("name", ["resnet8", "rnnt"])
def test_other_schemes(name, scheme, tolerance):
    checked_report(Subject(name), tolerance, scheme)


@pytest.mark.parametrize("name", [name for name in CASES if "hifi" in CASES[name]().target])
def test_case(name):
    case = CASES[name]()
    quantize = ld.Quantize(case.scheme, [case.make_inputs() for _ in range(16)])
    program = ld.compile(case.model, case.make_inputs(), case.target, quantize=quantize)
    inputs = case.make_inputs()
    assert_close(program.run(*inputs), case.model(*inputs), 0.04)


def test_compile_inspect_and_run_from_the_command_line(cli, scorer, scorer_pt2):
    _, inputs, expected = scorer
    np.savez("inputs.npz", *(tensor.numpy() for tensor in inputs))
    cli("compile", scorer_pt2, "-t", "hifi5", "-o", "scorer", "--verify", "-O", "name=scorer")

    facts = json.loads(cli("inspect", "scorer", "--json").stdout)
    assert facts["kernel_calls"]["xa_nn_matmul_f32xf32_f32"] == 1

    cli("run", "scorer", "inputs.npz", "-o", "outputs.npz")
    assert_close(torch.from_numpy(np.load("outputs.npz")["output_0"]), expected)
