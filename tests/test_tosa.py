"""Whole models on TOSA, from PyTorch to Arm's reference model, and from the command line."""

import copy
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
from models.llama import Llama, decode_step

CNNS = ["ds_cnn", "resnet8", "wake_words", "mobilenet_v2", "mobilenet_v3_small"]
# Random weights make these models far noisier than trained ones.
INT8_ERRORS = {
    "ds_cnn": 0.03,
    "resnet8": 0.03,
    "wake_words": 0.2,
    "mobilenet_v2": 0.1,
    "mobilenet_v3_small": 0.1,
    "autoencoder": 0.1,
    "lstm": 0.03,
    "rnnt": 0.03,
    "baby_llama": 0.1,
    "vit_tiny": 0.1,
}


def contents_of(program, folder):
    program.save(folder / "model.tosa")
    return api.read((folder / "model.tosa").read_bytes())


class Subject:
    def __init__(self, name):
        self.name = name
        self.model, make_inputs = zoo.load(name)
        first = make_inputs()
        size = first[0].numel()
        # The error of one small call varies tenfold, so there it is taken over several.
        self.calls = [first, *(make_inputs() for _ in range(15 * (size < 1000)))]
        # A few images hold as many samples of each activation as dozens of small inputs do.
        batches = 3 if size > 100_000 else 8 if size > 1000 else 32
        self.calibration = [make_inputs() for _ in range(batches)]
        if isinstance(self.model, Llama):
            config = self.model.config
            self.calibration = [decode_step(config, position) for position in range(batches)]
            self.calls = [decode_step(config, position) for position in range(4)]
        self.exported = torch.export.export(self.model, self.calls[0])
        reference = copy.deepcopy(self.model)
        self.expected = self.results_of(reference)

    def results_of(self, forward):
        """Each output, stacked over the calls."""
        results = [pytree.tree_leaves(forward(*inputs)) for inputs in self.calls]
        return list(map(torch.stack, zip(*results, strict=True)))

    def check(self, folder, tolerance, scheme=None):
        quantize = scheme and ld.Quantize(scheme, self.calibration)
        program = ld.compile(self.exported, target="tosa", quantize=quantize)
        assert_close(self.results_of(program.run), self.expected, tolerance)
        contents = contents_of(program, folder)
        if self.name in CNNS:
            assert contents.operators["TRANSPOSE"] <= 1
        return contents


@pytest.fixture(scope="module", params=INT8_ERRORS)
def subject(request):
    return Subject(request.param)


def test_float(subject, tmp_path):
    subject.check(tmp_path, 1e-4)


def test_int8(subject, tmp_path):
    assert "fp32" not in subject.check(tmp_path, INT8_ERRORS[subject.name], "int8").types


@pytest.mark.parametrize("name", ["resnet8", "rnnt", "baby_llama"])
def test_int16x8(name, tmp_path):
    types = Subject(name).check(tmp_path, 0.03, "int16x8").types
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
