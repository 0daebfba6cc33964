"""Whole models on Ethos-U: the saved command streams against Arm's reference model and PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.extension.pybindings import portable_lib

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models.cases import CASES
from tests.ethosu_reference import beside_reference_model
from tests.subjects import INT8_ERRORS, Subject

U55, U85 = "ethos-u55-128", "ethos-u85-256"
CONVERSIONS = {
    "quantized_decomposed::quantize_per_tensor.out",
    "quantized_decomposed::dequantize_per_tensor.out",
}
LACKED_BY_U55 = {"rnnt": {"embedding"}, "baby_llama": {"embedding", "index", "index_copy_"}}


def verify_in_executorch(program, folder):
    """Verify the file in ExecuTorch. Its wheel has no Ethos-U delegate, so no method is loaded."""
    program.save(folder / "model.pte")
    level = portable_lib.Verification.InternalConsistency
    loaded = portable_lib._load_program(str(folder / "model.pte"), program_verification=level)
    assert loaded.get_method_name(0) == "forward"


def checked_report(subject, target, scheme, tolerance, folder):
    with beside_reference_model() as compared:
        program = subject.compile(target, scheme)
        subject.check(program, tolerance)
    assert len(compared) == program.report.delegate_calls * len(subject.calls) > 0
    verify_in_executorch(program, folder)
    return program.report


@pytest.fixture(scope="module", params=INT8_ERRORS)
def subject(request):
    return Subject(request.param)


@pytest.mark.parametrize("target", [U55, U85])
def test_int8(subject, target, tmp_path):
    report = checked_report(subject, target, "int8", INT8_ERRORS[subject.name], tmp_path)
    lacked = LACKED_BY_U55.get(subject.name, set()) if target == U55 else set()
    assert {entry.op for entry in report.fallbacks} == lacked
    assert lacked or report.delegate_calls == 1


@pytest.mark.parametrize(
    ("name", "target"), [("resnet8", U55), ("rnnt", U85), ("ds_cnn", "ethos-u65-512")]
)
def test_int16x8(name, target, tmp_path):
    assert not checked_report(Subject(name), target, "int16x8", 0.03, tmp_path).fallbacks


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", [name for name in CASES if "ethos" in CASES[name]().target])
def test_case(name, target, tmp_path):
    case = CASES[name]()
    quantize = ld.Quantize(case.scheme, [case.make_inputs() for _ in range(16)])
    inputs = case.make_inputs()
    with beside_reference_model():
        program = ld.compile(case.model, inputs, target, quantize=quantize, strict=True)
        assert_close(program.run(*inputs), case.model(*inputs), 0.04)
    verify_in_executorch(program, tmp_path)


@pytest.mark.parametrize(("target", "delegated"), [(U55, False), (U85, True)])
def test_compile_inspect_and_run_from_the_command_line(cli, scorer, scorer_pt2, target, delegated):
    _, inputs, expected = scorer
    np.savez("inputs.npz", *(tensor.numpy() for tensor in inputs))
    options = ["--quantize", "int8", "--calibration", "inputs.npz", "-O", "sram_budget=4096"]
    done = cli("compile", scorer_pt2, "-t", target, "-o", "m.pte", "--verify", "--json", *options)
    assert json.loads(done.stdout)["estimate"]["cycles"] > 0

    facts = json.loads(cli("inspect", "m.pte", "--json").stdout)
    assert facts["delegate_calls"] == {"EthosUBackend": 1}
    assert (set(facts["kernel_calls"]) == CONVERSIONS) == delegated

    cli("run", "m.pte", "inputs.npz", "-o", "outputs.npz")
    assert_close(torch.from_numpy(np.load("outputs.npz")["output_0"]), expected, 0.04)


def test_the_command_line_writes_and_runs_each_format(cli, scorer, scorer_pt2):
    np.savez("inputs.npz", *(tensor.numpy() for tensor in scorer[1]))
    shutil.copy(scorer_pt2, "m.pt2")
    options = ["--quantize", "int8", "--calibration", "inputs.npz", "--io", "int8"]
    outputs = []
    for format, path in [("pte", "m.pte"), ("tflite", "m.tflite"), ("c", "m.ethosu")]:
        cli("compile", "m.pt2", "-t", U55, "-O", f"format={format}", *options)
        shown = cli("inspect", path).stdout
        assert all(fact in shown for fact in (U55, "Shared_Sram", "zero point"))
        outputs.append(json.loads(cli("run", path, "inputs.npz", "--json").stdout))
    assert outputs[0] == outputs[1] == outputs[2]
    assert_close(torch.tensor(outputs[0]["output_0"]), scorer[2], 0.04)


@pytest.mark.parametrize("format", ["pte", "tflite", "c"])
def test_run_takes_and_returns_stored_integers(cli, format):
    model, x = torch.nn.Linear(4, 3).eval(), torch.linspace(-1, 1, 32).reshape(8, 4)
    quantize = ld.Quantize("int8", [(x,)], io="int8")
    program = ld.compile(model, (x,), U55, quantize=quantize, options={"format": format})
    program.save("saved")
    given, result = (side[0].type.quant for side in program.report.methods["forward"])
    np.save("x.npy", given.quantize(x).numpy())
    cli("run", "saved", "x.npy", "-o", "y.npz")
    stored = torch.from_numpy(np.load("y.npz")["output_0"])
    assert stored.dtype == torch.int8
    assert torch.equal(result.dequantize(stored), program.run(x))


@pytest.mark.parametrize(
    ("output", "options", "advice"),
    [
        ("m.tflite", [], "-O format=tflite"),
        ("m.c", [], "-O format=c"),
        ("m.pte", ["-O", "format=c"], "m.ethosu"),
    ],
)
def test_an_output_that_is_named_like_another_format_is_refused(
    cli, scorer_pt2, output, options, advice
):
    assert advice in cli("compile", scorer_pt2, "-t", U55, "-o", output, *options, status=2).stderr
    assert not Path(output).exists()
