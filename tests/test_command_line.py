"""The `lowerdeck` command: its output, its exit status and the files that it leaves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close

COMPILE = ("compile", "model.pt2", "--target", "xnnpack")


@pytest.fixture(autouse=True)
def _model_in_folder(scorer_pt2, tmp_path):
    shutil.copy(scorer_pt2, tmp_path / "model.pt2")


@pytest.fixture(scope="module")
def scorer_pte(scorer_pt2):
    path = scorer_pt2.with_name("compiled.pte")
    ld.compile(scorer_pt2, target="xnnpack").save(path)
    return path


@pytest.fixture
def arrays(scorer):
    return [tensor.numpy() for tensor in scorer[1]]


def folder_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def replace_model(model, *inputs):
    torch.export.save(torch.export.export(model, inputs), "model.pt2")


def test_compile_writes_beside_the_model_and_reports(cli, scorer_pte):
    output = cli(*COMPILE).stdout
    assert "embedding" in output
    assert "Wrote model.pte" in output
    assert Path("model.pte").read_bytes() == scorer_pte.read_bytes()


def test_compile_verifies_and_prints_json(cli):
    report = json.loads(cli(*COMPILE, "-o", "out.pte", "--verify", "--json").stdout)
    assert {"version", "target", "fallbacks", "inputs", "outputs", "memory"} <= set(report)
    assert {"arena_bytes", "scratch_bytes", "constant_bytes"} <= set(report["memory"])
    assert [entry["op"] for entry in report["fallbacks"]] == ["embedding"]
    assert report["verification"]["ok"]
    assert report["file_bytes"] == Path("out.pte").stat().st_size


def test_strict_takes_a_model_that_is_all_on_the_target(cli):
    replace_model(nn.Linear(3, 2), torch.ones(1, 3))
    assert "Matches PyTorch" in cli(*COMPILE, "--strict", "--verify").stdout


def truncate_model():
    Path("model.pt2").write_bytes(Path("model.pt2").read_bytes()[:500])


def export_in_training_mode():
    replace_model(nn.Sequential(nn.Linear(3, 2), nn.Dropout()), torch.ones(1, 3))


def export_unrunnable_operator():
    replace_model(as_module(lambda x: torch.linalg.eigvalsh(x)), torch.eye(3))


def export_ill_conditioned_model():
    """Export a model in which a last-bit difference changes the result completely."""
    x = torch.linspace(-2, 2, 1000)
    replace_model(as_module(lambda x: (x.tanh() * 1e7).cos()), x)


@pytest.mark.parametrize("has_old_output", [False, True])
@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (None, ["--target", "xnpack"], "Did you mean `xnnpack`?"),
        (None, ["--strict"], "embedding"),
        (None, ["-o", "missing/model.pte"], "missing"),
        (None, ["-o", "model.pt2/model.pte"], "model.pt2/model.pte"),
        (truncate_model, [], "model.pt2"),
        (export_in_training_mode, [], "eval()"),
        (export_unrunnable_operator, [], "eig"),
        (export_ill_conditioned_model, ["--verify"], "does not match PyTorch"),
    ],
)
def test_failed_compile_says_why_and_changes_no_file(
    cli, prepare, options, message, has_old_output
):
    if prepare:
        prepare()
    if has_old_output:
        Path("model.pte").write_bytes(b"an earlier build")
    before = folder_contents()
    assert message in cli(*COMPILE, *options, status=1).stderr
    assert folder_contents() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "model.pt2"], "--target"),
        (["compile", "absent.pt2", "--target", "xnnpack"], "absent.pt2"),
        ([*COMPILE, "--optimize", "beauty"], "beauty"),
        ([*COMPILE, "-o", "model.pt2"], "overwrite"),
        (["decompile"], "decompile"),
    ],
)
def test_bad_usage_exits_with_2(cli, arguments, message):
    before = folder_contents()
    assert message in cli(*arguments, status=2).stderr
    assert folder_contents() == before


def save_npy(tokens, offsets):
    np.save("tokens.npy", tokens)
    np.save("offsets.npy", offsets)
    return ["tokens.npy", "offsets.npy"]


def save_npz(tokens, offsets):
    np.savez("inputs.npz", tokens, offsets)
    return ["inputs.npz"]


def save_npz_with_own_names(tokens, offsets):
    np.savez_compressed("inputs.npz", tokens=tokens, offsets=offsets)
    return ["inputs.npz"]


def save_npz_with_port_names(tokens, offsets):
    np.savez("inputs.npz", input_1=offsets, input_0=tokens)
    return ["inputs.npz"]


def save_other_widths(tokens, offsets):
    return save_npy(tokens.astype(np.int32), offsets.astype(np.float64))


def save_other_layouts(tokens, offsets):
    return save_npy(np.asfortranarray(tokens), offsets.astype(">f4"))


@pytest.mark.parametrize(
    "save",
    [
        save_npy,
        save_npz,
        save_npz_with_own_names,
        save_npz_with_port_names,
        save_other_widths,
        save_other_layouts,
    ],
)
def test_run_takes_arrays_as_people_save_them(cli, scorer, scorer_pte, arrays, save):
    assert "output_0" in cli("run", scorer_pte, *save(*arrays), "-o", "out.npz").stdout
    with np.load("out.npz") as outputs:
        assert_close(torch.from_numpy(outputs["output_0"]), scorer[2])


def test_run_prints_json(cli, scorer, scorer_pte, arrays):
    outputs = json.loads(cli("run", scorer_pte, *save_npy(*arrays), "--json").stdout)
    assert_close(torch.tensor(outputs["output_0"]), scorer[2])


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda tokens, offsets: save_npy(tokens, offsets)[:1], "takes 2 tensors"),
        (lambda tokens, offsets: save_npy(tokens, offsets[0]), "must be"),
        (lambda tokens, offsets: save_npy(tokens + 0.5, offsets), "cannot hold"),
        (lambda tokens, offsets: save_npy(tokens.astype(object), offsets), "plain arrays"),
        (lambda tokens, offsets: save_npy(tokens + 100, offsets), "The runtime"),
    ],
    ids=["too few", "shape", "fractional indices", "pickled", "index out of range"],
)
def test_run_refuses_wrong_inputs(cli, scorer_pte, arrays, save, message):
    inputs = save(*arrays)
    Path("out.npz").write_bytes(b"earlier results")
    before = folder_contents()
    assert message in cli("run", scorer_pte, *inputs, "-o", "out.npz", status=1).stderr
    assert folder_contents() == before


def test_inspect_shows_ports_and_calls(cli, scorer_pte):
    assert "aten::embedding.out" in cli("inspect", scorer_pte).stdout
    found = json.loads(cli("inspect", scorer_pte, "--json").stdout)
    assert [port["shape"] for port in found["inputs"]] == [[2, 2], [2, 2, 4]]
    assert found["delegate_calls"] == {"XnnpackBackend": 1}
    assert found["kernel_calls"] == {"aten::embedding.out": 1}


@pytest.mark.parametrize("command", ["inspect", "run"])
def test_a_file_that_is_no_program_is_refused(cli, scorer_pte, command):
    Path("cut.pte").write_bytes(scorer_pte.read_bytes()[:-200])
    assert "truncated" in cli(command, "cut.pte", status=1).stderr
    assert "compile it first" in cli(command, "model.pt2", status=1).stderr


def test_targets_lists_the_backend(cli):
    summary = json.loads(cli("targets", "--json").stdout)["xnnpack"]
    assert summary in cli("targets").stdout


def test_ops_prints_the_operator_page(cli):
    assert "tanh" in cli("ops", "--target", "xnnpack").stdout
    assert "Installed targets" in cli("ops", "--target", "abacus", status=1).stderr
