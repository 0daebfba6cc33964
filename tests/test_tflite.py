"""The zoo, the hard cases and the models with control flow, on LiteRT and on Micro."""

import copy
import subprocess
import sys

import pytest
import torch

import lowerdeck as ld
from lowerdeck.testing import assert_close
from lowerdeck.verification import TOLERANCE
from models import control_flow
from models.cases import CASES
from models.zoo import ZOO
from tests.subjects import INT8_ERRORS, Subject

SMALL = ("ds_cnn", "resnet8", "wake_words", "autoencoder", "rnnt", "lstm", "baby_llama")
QUICK = ("ds_cnn", "resnet8", "autoencoder", "rnnt", "lstm", "baby_llama")
TARGETS = ("litert", "tflite-micro")


def quick_or_long(names, quick=QUICK):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.long) for x in names]


@pytest.mark.parametrize("name", quick_or_long(ZOO))
def test_on_litert_in_float32(name):
    subject = Subject(name)
    subject.check(subject.compile("litert"), TOLERANCE)


@pytest.mark.parametrize("scheme", quick_or_long(["int8", "dynamic-int8"], ["int8"]))
@pytest.mark.parametrize("name", quick_or_long(INT8_ERRORS, ["ds_cnn", "lstm"]))
def test_on_litert_quantized(name, scheme):
    subject = Subject(name)
    subject.check(subject.compile("litert", scheme), INT8_ERRORS[name])


@pytest.mark.parametrize(
    ("scheme", "io"),
    [
        ("int8", None),
        *(
            pytest.param(*flow, marks=pytest.mark.long)
            for flow in [(None, None), ("int8", "int8"), ("int16x8", None), ("int16x8", "int16")]
        ),
    ],
)
@pytest.mark.parametrize("name", SMALL)
def test_on_micro_and_through_vela(name, scheme, io, tmp_path):
    subject = Subject(name)
    program = subject.compile("tflite-micro", scheme, io)
    subject.check(program, INT8_ERRORS[name] if scheme else TOLERANCE)
    program.save(path := tmp_path / "model.tflite")
    vela = [sys.executable, "-m", "ethosu.vela", "--accelerator-config", "ethos-u55-128"]
    subprocess.run([*vela, path, "--output-dir", tmp_path], check=True)
    assert (tmp_path / "model_vela.tflite").exists()


@torch.no_grad()
def check_calls(model, calls, target, dynamic_shapes):
    if dynamic_shapes and target == "tflite-micro":
        with pytest.raises(ld.UnsupportedError, match="without `dynamic_shapes`"):
            ld.compile(model, calls[0], target, dynamic_shapes=dynamic_shapes)
        return None
    reference = copy.deepcopy(model)
    program = ld.compile(model, calls[0], target, dynamic_shapes=dynamic_shapes)
    for inputs in calls:
        assert_close(program.run(*copy.deepcopy(inputs)), reference(*copy.deepcopy(inputs)))
    return program


@pytest.mark.parametrize("target", quick_or_long(TARGETS, ["litert"]))
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]().scheme is None])
def test_hard_cases(name, target):
    case = CASES[name]()
    if name == "boxes_above_threshold":
        with pytest.raises(ld.UnsupportedError, match="a tensor's values decide one"):
            ld.compile(case.model, case.make_inputs(), target)
        return
    calls = [case.make_inputs() for _ in range(case.calls)]
    calls += [case.other_inputs(), case.make_inputs()] if case.other_inputs else []
    check_calls(case.model, calls, target, case.dynamic_shapes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", quick_or_long(control_flow.MODELS, ["nested_branches", "state_written_in_a_loop"])
)
def test_branches_and_loops_become_if_and_while(name, target):
    example = control_flow.MODELS[name]()
    if name == "branches_of_different_shapes":
        with pytest.raises(ld.UnsupportedError, match="a tensor's values decide one"):
            ld.compile(example.model, example.calls[0], target)
    elif program := check_calls(example.model, example.calls, target, example.dynamic_shapes):
        # That loop is short and its predicates are constants, so it is unrolled without a branch.
        is_unrolled = name == "branch_in_a_loop"
        assert {"IF", "WHILE"}.isdisjoint(program.report.kernel_calls) == is_unrolled
