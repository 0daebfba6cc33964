"""`compile` and `Program` as users call them, with good input and bad."""

import errno
import json
import stat

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.backend.destination import replacing
from lowerdeck.testing import as_module, assert_close

pytestmark = pytest.mark.usefixtures("toy")


def compile_toy(model, *inputs, **options):
    return ld.compile(model, inputs or None, target="toy", **options)


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(randn(3))

    def forward(self, pair, *, shift, times=2):
        return {"sum": pair[0] + pair[1] * times, "rest": [shift * self.gain]}


def structured():
    model, args, kwargs = Structured(), ((randn(3), randn(3)),), {"shift": randn(3), "times": 3}
    return model, args, kwargs, ld.compile(model, args, target="toy", kwargs=kwargs)


def test_inputs_and_outputs_keep_the_models_structure():
    model, args, kwargs, program = structured()
    result = program.run(*args, times=3, shift=kwargs["shift"])
    assert list(result) == ["sum", "rest"]
    assert_close(result, model(*args, **kwargs))


def test_a_fixed_argument_cannot_change():
    _, args, kwargs, program = structured()
    with pytest.raises(ld.LowerdeckError, match="`times` was fixed to 3"):
        program.run(*args, shift=kwargs["shift"], times=4)


def test_a_program_keeps_its_weights_when_the_model_changes_and_verify_notices():
    model, args, kwargs, program = structured()
    before = program.run(*args, **kwargs)
    assert program.verify().ok
    model.gain.data.add_(1)
    assert_close(program.run(*args, **kwargs), before)
    result = program.verify()
    assert not result.ok
    assert "output_1" in next(line for line in str(result).splitlines() if "FAILED" in line)


def test_an_exported_program_or_its_file_needs_no_inputs(tmp_path):
    exported = torch.export.export(nn.Tanh(), (randn(3),))
    torch.export.save(exported, tmp_path / "model.pt2")
    for model in (exported, tmp_path / "model.pt2", str(tmp_path / "model.pt2")):
        assert compile_toy(model).verify().ok


def test_the_report_is_ready_for_json():
    program = compile_toy(nn.Tanh(), randn(3, 2), dynamic_shapes=({0: Dim("rows", max=9)},))
    report = json.loads(json.dumps(program.report.to_dict()))
    assert (report["version"], report["target"], report["fallbacks"]) == (1, "toy", [])
    assert (report["outputs"][0]["shape"], report["inputs"][0]["dynamic_axes"]) == ([9, 2], [0])
    assert report["memory"].keys() == {"arena_bytes", "scratch_bytes", "constant_bytes"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((randn(3, 2),), "2 positional arguments"),
        ((randn(3, 2), [1.0]), "must be a dense tensor"),
        ((randn(3, 2).double(), randn(3, 2)), r"\.to\(torch.float32\)"),
        ((randn(3), randn(3, 2)), "Reshape it"),
        ((randn(3, 4), randn(3, 2)), "axis 1, compile again"),
        ((randn(3, 2), randn(4, 2)), "axis 0 must be 3"),
    ],
)
def test_wrong_inputs(inputs, message):
    rows = {0: Dim("rows", max=9)}
    program = compile_toy(
        as_module(torch.add), randn(3, 2), randn(3, 2), dynamic_shapes=((rows, rows),)
    )
    assert not program.report.assumptions
    with pytest.raises(ld.LowerdeckError, match=message):
        program.run(*inputs)


def test_an_unknown_target_suggests_the_nearest():
    with pytest.raises(ld.LowerdeckError, match=r"no target `tou`\. Did you mean `toy`"):
        ld.compile(nn.Tanh(), (randn(3),), target="tou")


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.BatchNorm1d(3), nn.GRU(3, 3, 2, dropout=0.5)], ids=str
)
def test_training_mode_is_refused_and_changes_nothing(layer):
    model = nn.Sequential(layer).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ld.LowerdeckError, match=r"(?s)training mode.*module 0.*model\.eval\(\)"):
        compile_toy(model, randn(4, 3))
    assert_close(dict(model.state_dict()), before, tolerance=0)


def test_the_training_flag_alone_is_harmless():
    assert compile_toy(nn.Sequential(nn.Tanh(), nn.Dropout(0.0)).train(), randn(3)).verify().ok


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (nn.Tanh(), None, {}, "needs example inputs"),
        (nn.Tanh(), {"input": randn(3)}, {}, "kwargs="),
        (nn.Tanh(), (randn(3), randn(3)), {}, "must match the arguments of `forward`"),
        (nn.Linear(4, 2), (randn(3),), {}, "could not trace"),
        (torch.tanh, (randn(3),), {}, "Give a torch.nn.Module"),
        ("no/such/model.pt2", None, {}, "Cannot read no/such/model.pt2"),
        (__file__, None, {}, "not a readable .pt2"),
        (nn.Tanh(), (randn(3),), {"optimize": "fast"}, '"speed" or "size"'),
        (nn.Tanh(), (randn(3),), {"dynamic_shapes": ({0: Dim("n")},)}, "no upper bound"),
        (Branching(), (randn(3),), {}, r"(?s)test_interface\.py:\d+: return x if.*torch\.cond"),
        (as_module(torch.randn_like), (randn(3),), {}, "draws random numbers"),
        (nn.LSTM(3, 3), (randn(4, 1, 3),), {"dynamic_shapes": ({0: Dim("n", max=9)},)}, "one step"),
    ],
)
def test_bad_models_and_options(model, inputs, options, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        ld.compile(model, inputs, target="toy", **options)


def test_the_error_for_a_checkpoint_says_how_to_export(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt2")
    with pytest.raises(ld.LowerdeckError, match=r"no exported program.*torch\.export\.save"):
        compile_toy(tmp_path / "model.pt2")


@pytest.mark.parametrize("name", ["missing/model.ticket", ".", "file/model.ticket"])
def test_an_unwritable_path_leaves_nothing(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ld.LowerdeckError, match="Cannot write"):
        compile_toy(nn.Tanh(), randn(3)).save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr
)
def test_a_failed_write_keeps_the_old_file(tmp_path, failure):
    def fail_midway():
        with replacing(tmp_path / "model") as file:
            file.write(b"half")
            raise failure

    (tmp_path / "model").write_text("old")
    with pytest.raises((ld.LowerdeckError, KeyboardInterrupt)):
        fail_midway()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]


def test_saving_keeps_a_link_and_the_old_permissions(tmp_path):
    (tmp_path / "real").touch(mode=0o640)
    (tmp_path / "link").symlink_to("real")
    compile_toy(nn.Tanh(), randn(3)).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes()
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o640


def test_sizes_that_break_a_traced_branch_are_refused_and_reported(interpreter):
    model = as_module(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    program = compile_toy(model, randn(4), dynamic_shapes=(({0: Dim.DYNAMIC(max=9)},),))
    assert program.report.assumptions == ["(inputs[0].shape[0] % 2) == 0"]
    assert_close(program.run(torch.zeros(6)), torch.ones(6))
    with pytest.raises(ld.LowerdeckError, match=r"break what torch\.export assumed"):
        program.run(randn(5))


def test_an_example_too_long_for_a_position_table_names_the_layer():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 2)

        def forward(self, x):
            return x + self.table(torch.arange(len(x)))

    with pytest.raises(ld.LowerdeckError, match=r"(?s)`embedding` fails.*self\.table\(torch"):
        compile_toy(Positions(), randn(5, 2))


def test_a_format_with_one_method_refuses_several(toy):
    with pytest.raises(ld.UnsupportedError, match="holds only one method"):
        ld.compile({"first": nn.Tanh(), "second": nn.Tanh()}, target="toy")
