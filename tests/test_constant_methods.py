"""A file holds methods that return fixed values, as ExecuTorch's runners read them."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from executorch.extension.pybindings import portable_lib
from torch import nn

import lowerdeck as ld
from lowerdeck.cli import main

CONSTANTS = {
    "get_max_seq_len": np.int64(128),
    "get_eos_ids": [2, 0, 2],
    "use_kv_cache": True,
    "enable_dynamic_shape": False,
    "get_temperature": 1.0,
    "get_language": "français",
    "get_nothing": [],
}
RESULTS = {
    "get_max_seq_len": [128],
    "get_eos_ids": [2, 0, 2],
    "use_kv_cache": [True],
    "enable_dynamic_shape": [False],
    "get_temperature": [1.0],
    "get_language": ["français"],
    "get_nothing": [],
}
X = torch.ones(2)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.fixture(scope="module")
def program():
    return ld.compile(Total(), (X,), "xnnpack", constant_methods=CONSTANTS)


@pytest.fixture(scope="module")
def path(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("constants") / "model.pte"
    program.save(path)
    return path


def test_the_runtime_reads_each_value_with_its_type(path):
    module = portable_lib._load_for_executorch(str(path))
    assert repr({name: module.run_method(name, []) for name in CONSTANTS}) == repr(RESULTS)


def test_the_model_stays_the_only_method_of_the_program(program):
    assert list(program.methods) == ["forward"]
    assert program.verify().ok
    assert "share_memory_arenas" not in program.report.settings


def test_a_phone_loads_them_beside_state(on_phone):
    assert ld.compile(Total(), (X,), "xnnpack", constant_methods=CONSTANTS).verify().ok


def test_the_report_and_the_commands_show_them(program, path):
    assert program.report.to_dict()["constant_methods"] == RESULTS
    assert "2, 0, 2" in str(program.report)
    assert "128" in CliRunner().invoke(main, ["inspect", str(path)]).output
    called = CliRunner().invoke(main, ["run", str(path), "--method", "get_eos_ids", "--json"])
    assert list(json.loads(called.output).values()) == [2, 0, 2]


@pytest.mark.parametrize(
    ("constants", "reason"),
    [
        ([128], "is a dict by name"),
        ({"forward": 1}, "`forward` has the name of one of the model's"),
        ({"ids": torch.tensor([2])}, r"`ids` holds a value of type Tensor.*`\.tolist\(\)`"),
        ({"ids": [[2]]}, "`ids` holds a value of type list"),
        ({"id": None}, "`id` holds a value of type NoneType"),
        ({"id": 1 << 63}, "does not fit in int64"),
    ],
)
def test_other_values_are_refused(constants, reason):
    with pytest.raises(ld.LowerdeckError, match=reason):
        ld.compile(Total(), (X,), "xnnpack", constant_methods=constants)


def test_a_value_among_the_methods_names_the_argument():
    with pytest.raises(ld.LowerdeckError, match=r"constant_methods=\{'length'"):
        ld.compile({"forward": Total(), "length": 8}, {"forward": (X,)}, "xnnpack")


def test_a_format_without_methods_refuses_them():
    with pytest.raises(ld.UnsupportedError, match="tosa holds no constant methods"):
        ld.compile(Total(), (X,), "tosa", constant_methods={"length": 8})
