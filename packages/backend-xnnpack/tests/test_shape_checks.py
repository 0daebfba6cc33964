"""A saved file fails a call whose inputs have shapes that it was not compiled for."""

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.pte import describe
from lowerdeck.testing import assert_close


class Blend(nn.Module):
    def forward(self, x, y):
        return x.tanh(), y.tanh()


ROWS, COLUMNS = Dim("rows", min=3, max=8), Dim("columns", min=2, max=6)
SHAPES = {"x": {0: ROWS, 1: COLUMNS}, "y": {0: 2 * ROWS + 1, 2: COLUMNS}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checks") / "blend.pte"
    ld.compile(Blend(), (randn(4, 3), randn(9, 2, 3)), "xnnpack", dynamic_shapes=SHAPES).save(path)
    return path


@pytest.mark.parametrize(
    ("x", "y", "offender"),
    [
        pytest.param((2, 3), (5, 2, 3), "x", id="below the least size"),
        pytest.param((3, 7), (7, 2, 7), "x", id="one axis past its bound, in few elements"),
        pytest.param((4, 3), (9, 3, 3), "y", id="static axis"),
        pytest.param((4, 3), (9, 2, 4), "y", id="shared axis"),
        pytest.param((4, 3), (8, 2, 3), "y", id="derived axis"),
    ],
)
def test_another_shape_fails_the_call_and_not_the_next(saved, x, y, offender, capfd):
    module = portable_lib._load_for_executorch(str(saved))
    with pytest.raises(RuntimeError):
        module.forward([randn(x), randn(y)])
    assert f"The input `{offender}` must have the shape" in capfd.readouterr().err
    for rows, columns in ((3, 2), (8, 6)):
        inputs = randn(rows, columns), randn(2 * rows + 1, 2, columns)
        assert_close(module.forward(inputs), Blend()(*inputs))


def test_the_file_lists_its_checks_and_the_kernel_that_they_need(saved):
    details = describe(saved).details
    assert len(details["checks"]) == 2
    assert details["kernel_for_checks"] == "aten::gelu.out"


def test_a_static_file_needs_no_check(tmp_path):
    ld.compile(nn.Tanh(), (torch.ones(3),), "xnnpack").save(tmp_path / "model.pte")
    assert "checks" not in describe(tmp_path / "model.pte").details
