"""Whole models on TOSA, from PyTorch to Arm's reference model, and from the command line."""

import json

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import lowerdeck as ld
from lowerdeck.testing import assert_close
from lowerdeck_tosa import api
from models import zoo
from models.cases import CASES
from tests.subjects import INT8_ERRORS, Subject

CNNS = ["ds_cnn", "resnet8", "wake_words", "mobilenet_v2", "mobilenet_v3_small"]


def contents_of(program, folder):
    program.save(folder / "model.tosa")
    return api.read((folder / "model.tosa").read_bytes())


def checked_contents(subject, folder, tolerance, scheme=None):
    program = subject.compile("tosa", scheme)
    subject.check(program, tolerance)
    contents = contents_of(program, folder)
    if subject.name in CNNS:
        assert contents.operators["TRANSPOSE"] <= 1
    return contents


@pytest.fixture(scope="module", params=INT8_ERRORS)
def subject(request):
    return Subject(request.param)


def test_float(subject, tmp_path):
    checked_contents(subject, tmp_path, 1e-4)


def test_int8(subject, tmp_path):
    contents = checked_contents(subject, tmp_path, INT8_ERRORS[subject.name], "int8")
    assert "fp32" not in contents.types


@pytest.mark.parametrize("name", ["resnet8", "rnnt", "baby_llama"])
def test_int16x8(name, tmp_path):
    types = checked_contents(Subject(name), tmp_path, 0.03, "int16x8").types
    assert "int48" in types
    assert "fp32" not in types


@pytest.mark.parametrize("name", CNNS)
def test_cnn_with_channels_last_input_has_no_transpose(name, tmp_path):
    model, make_inputs = zoo.load(name)
    inputs = (make_inputs()[0].to(memory_format=torch.channels_last),)
    exported = torch.export.export(model, inputs)
    for quantize in (None, ld.Quantize("int8", [inputs])):
        program = ld.compile(exported, target="tosa", quantize=quantize)
        assert "TRANSPOSE" not in contents_of(program, tmp_path).operators


@pytest.mark.parametrize(
    "name", [name for name in CASES if CASES[name]().target.startswith(("tosa", "ethos"))]
)
def test_case(name):
    """The Ethos-U cases pass through TOSA too."""
    case = CASES[name]()
    quantize = case.scheme and ld.Quantize(case.scheme, [case.make_inputs() for _ in range(16)])
    program = ld.compile(case.model, case.make_inputs(), target="tosa", quantize=quantize)
    inputs = case.make_inputs()
    assert_close(program.run(*inputs), case.model(*inputs), 0.04 if quantize else 1e-4)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_compile_inspect_and_run_from_the_command_line(cli, scorer, scorer_pt2, scheme):
    _, inputs, expected = scorer
    np.savez("inputs.npz", *(tensor.numpy() for tensor in pytree.tree_leaves(inputs)))
    options = ["--quantize", scheme, "--calibration", "inputs.npz"] if scheme else []
    report = cli("compile", scorer_pt2, "-t", "tosa", "-o", "m.tosa", "--verify", *options).output
    assert "int64 in the model" in report

    facts = json.loads(cli("inspect", "m.tosa", "--json").stdout)
    assert facts["graph_inputs"]["tokens"] == "int32[2, 2]"
    assert facts["operators"]["GATHER"] == 1
    assert ("scale" in facts["outputs"][0]) == bool(scheme)

    cli("run", "m.tosa", "inputs.npz", "-o", "outputs.npz")
    actual = torch.from_numpy(np.load("outputs.npz")["output_0"])
    assert_close(actual, expected, 0.04 if scheme else 1e-4)
