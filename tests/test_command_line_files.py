"""The command line never overwrites its input files, and identifies each kind of file rightly."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.cli.samples import load_calls
from lowerdeck.ir import Port, TensorType

COMPILE = ("compile", "model.pt2", "-t", "xnnpack")
QUANTIZE = (*COMPILE, "--quantize", "int8", "--calibration")
LONG_NAME = "n" * 300


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, left, right, scale):
        return (left - right) * scale, self.head(left)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    exported = torch.export.export(Difference(), (torch.ones(2), torch.zeros(2), 3))
    torch.export.save(exported, folder / "model.pt2")
    program = ld.compile(exported, target="xnnpack", options={"separate_weights": True})
    program.save(folder / "built.pte")
    return folder, program


@pytest.fixture(autouse=True)
def _files(built, tmp_path, monkeypatch):
    shutil.copytree(built[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    np.savez("data/0.npz", right=np.ones(2), left=np.full(2, 5.0))
    shutil.copy("data/0.npz", "samples.npz")


def folder_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        (*QUANTIZE, "samples.npz", "-o", "samples.npz"),
        (*QUANTIZE, "samples.npz", "-o", "absent/../samples.npz"),
        (*QUANTIZE, "samples.npz", "-o", "symbolic.ptd"),
        (*QUANTIZE, "samples.npz", "--report", "hard"),
        (*QUANTIZE, "samples.npz", "--dump-to", "dumps"),
        (*QUANTIZE, "samples.npz", "-O", "separate_weights=true", "-o", "symbolic.pte"),
        (*QUANTIZE, "data", "-o", "data/0.npz"),
        (*QUANTIZE, "data", "-t", "hifi4", "-o", "data"),
        (*COMPILE, "-O", "separate_weights=true", "--report", "model.ptd"),
        (*COMPILE, "-t", "hifi4", "-o", "sources", "--report", "sources/report.html"),
        ("profile", *QUANTIZE[1:], "data", "--report", "data/0.npz"),
        ("run", "built.pte", "data", "-o", "data/0.npz"),
        ("run", "built.pte", "samples.npz", "-o", "built.ptd"),
    ],
    ids=lambda arguments: " ".join(arguments[-3:]),
)
def test_no_output_overwrites_an_input(cli, arguments):
    Path("symbolic.ptd").symlink_to("samples.npz")
    os.link("samples.npz", "hard")
    Path("dumps").mkdir()
    Path("dumps/00-import.txt").symlink_to("../samples.npz")
    before = folder_contents()
    assert "would overwrite" in cli(*arguments, status=2).stderr
    assert folder_contents() == before


def test_run_matches_an_archive_by_name(cli):
    outputs = json.loads(cli("run", "built.pte", "samples.npz", "--json").stdout)
    assert outputs["output_0"] == [12, 12]


def test_another_value_for_a_fixed_input_is_refused(cli):
    np.savez("samples.npz", left=np.ones(2), right=np.ones(2), scale=4)
    assert "fixed to 3" in cli("run", "built.pte", "samples.npz", status=1).stderr


def ports(*names, dtypes=(torch.float32, torch.float32)):
    return [Port(name, TensorType(dtype, (2,))) for name, dtype in zip(names, dtypes, strict=True)]


def loaded(paths, ports):
    (call,) = load_calls(list(map(Path, paths)), ports)
    return [x[0].item() for x in call]


FIRST, SECOND = np.full(2, 1.0), np.full(2, 2.5)


@pytest.mark.parametrize(
    ("names", "arrays"),
    [
        (("left", "right"), {"Right": SECOND, "Left": FIRST, "labels": np.array([None])}),
        (("left", "right"), {"right_test": SECOND, "left_test": FIRST}),
        (("left", "right"), {"right": SECOND, "arr_0": FIRST}),
        (("left", "right"), {"input_1": SECOND, "input_0": FIRST}),
        (("input_0", "input_1"), {"input_1": SECOND, "input_0": FIRST}),
        (("input_0", "input_1"), {"arr_1": SECOND, "arr_0": FIRST}),
    ],
)
def test_the_order_within_an_archive_does_not_count(names, arrays):
    np.savez("call.npz", **arrays)
    assert loaded(["call.npz"], ports(*names)) == [1, 2.5]


@pytest.mark.parametrize(
    ("names", "cause"), [(("input_0", "input_1"), "keeps no names"), (("a", "b"), "names differ")]
)
def test_an_archive_with_other_names_is_read_only_if_one_way_fits(names, cause):
    np.savez("call.npz", weights=SECOND, ids=FIRST)
    assert loaded(["call.npz"], ports(*names, dtypes=(torch.int64, torch.float32))) == [1, 2.5]
    with pytest.raises(ld.LowerdeckError, match=cause):
        loaded(["call.npz"], ports(*names))


def test_a_files_name_takes_precedence_over_its_position():
    np.save("right.npy", SECOND)
    np.save("other.npy", FIRST)
    assert loaded(["right.npy", "other.npy"], ports("left", "right")) == [1, 2.5]


def test_long_doubles_are_rounded_like_any_float():
    np.savez("call.npz", FIRST.astype(np.longdouble), SECOND.astype(np.longdouble))
    assert loaded(["call.npz"], ports("a", "b", dtypes=(torch.int64, torch.float32))) == [1, 2.5]
    with pytest.raises(ld.LowerdeckError, match="cannot hold"):
        loaded(["call.npz"], ports("a", "b", dtypes=(torch.float32, torch.int64)))


@pytest.mark.parametrize(
    ("array", "content"),
    [
        (np.ones(2, np.clongdouble), "complex numbers"),
        (np.array(["one", "two"]), "text"),
        (np.array({"left": 1}), "Python objects"),
        (np.array([1, 2], "datetime64[D]"), "dates"),
        (np.zeros(2, [("x", "f4")]), "records"),
    ],
)
def test_the_error_for_a_non_numeric_array_says_what_it_holds(cli, array, content):
    np.savez("samples.npz", left=array, right=FIRST)
    assert f"`left` holds {content}" in cli("run", "built.pte", "samples.npz", status=1).stderr


class MakesFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def safetensors(path):
    header = b'{"weight":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def torchscript(path):
    """Write a TorchScript archive member by member, since the newest torch cannot write one."""
    with zipfile.ZipFile(path, "w") as archive:
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"model/{member}", pickle.dumps(MakesFolderWhenUnpickled()))


@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (
            lambda path: torch.save({"weight": MakesFolderWhenUnpickled()}, path),
            "a checkpoint from `torch",
        ),
        (lambda path: torch.save(nn.Linear(1, 1), path), "of a whole module"),
        (
            lambda path: torch.save(
                MakesFolderWhenUnpickled(), path, _use_new_zipfile_serialization=False
            ),
            "in its old format",
        ),
        (torchscript, "a TorchScript file"),
        (
            lambda path: path.write_bytes(pickle.dumps(MakesFolderWhenUnpickled())),
            "a Python pickle",
        ),
        (safetensors, "a safetensors checkpoint"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.1"), "an ONNX model"),
        (Path.touch, "an empty file"),
    ],
)
def test_a_checkpoint_is_named_and_never_unpickled(cli, save, kind):
    save(Path("model.pt"))
    for arguments, advice in [
        (("compile", "model.pt", "-t", "xnnpack"), "torch.export.save"),
        (("inspect", "model.pt"), "torch.export.save"),
        (("run", "built.pte", "model.pt"), "numpy.save"),
        ((*QUANTIZE, "model.pt"), "numpy.save"),
    ]:
        error = cli(*arguments, status=1).stderr
        assert kind in error
        assert advice in error
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ((*COMPILE, "-o", LONG_NAME), 1),
        ((*COMPILE, "-t", "hifi4", "-o", LONG_NAME), 1),
        ((*COMPILE, "-O", "separate_weights=true", "-o", "n" * 254), 1),
        ((*COMPILE, "--dump-to", LONG_NAME), 1),
        (("new-backend", "acme", "-o", LONG_NAME), 1),
        (("inspect", LONG_NAME), 2),
    ],
    ids=["file", "folder", "companion", "dumps", "backend", "input"],
)
def test_an_overlong_name_is_an_error(cli, arguments, status):
    before = folder_contents()
    error = cli(*arguments, status=status).stderr
    assert ("too long" if status == 1 else "does not exist") in error
    assert folder_contents() == before


@pytest.mark.parametrize(
    ("name", "cause"), [(LONG_NAME, "shorter"), ("loop", "link"), ("a\0b", "null"), ("", "folder")]
)
def test_save_explains_a_name_that_it_cannot_write(built, name, cause):
    Path("loop").symlink_to("loop")
    before = folder_contents()
    with pytest.raises(ld.LowerdeckError, match=f"Cannot write.*{cause}"):
        built[1].save(name)
    assert folder_contents() == before


def test_a_weights_file_is_told_from_its_program(cli):
    assert "Name the .pte beside it" in cli("inspect", "built.ptd", status=1).stderr
