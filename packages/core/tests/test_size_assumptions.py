"""What export assumed about dynamic sizes is checked by the graph, or shown not to matter."""

import math

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.ir import ops, run_graph
from lowerdeck.testing import as_module, assert_close

pytestmark = pytest.mark.usefixtures("interpreter")

AUTO = Dim.AUTO(max=12)


def compile_from(form, model, examples, shapes, tmp_path):
    """Compile a module itself, its exported program, or that program's file."""
    if form == "module":
        return ld.compile(model, examples, "toy", dynamic_shapes=shapes)
    exported = torch.export.export(model, examples, dynamic_shapes=shapes, strict=form == "strict")
    if form == "file":
        torch.export.save(exported, tmp_path / "model.pt2")
        exported = tmp_path / "model.pt2"
    return ld.compile(exported, target="toy")


@pytest.mark.parametrize(
    ("form", "condition"),
    [
        ("module", lambda n, m: n % 2 == 0),
        ("module", lambda n, m: n != 5 and n * m > 20),
        ("module", lambda n, m: (n > 7) | (m == 4)),
        ("module", lambda n, m: n // m < 2 and torch.sym_max(n, m) < 11),
        ("module", lambda n, m: m / n < 0.9 and math.ceil(n * 0.3) == 2),
        ("program", lambda n, m: n > m),
        ("file", lambda n, m: (n + m) % 5 == 0),
        ("strict", lambda n, m: n >= m + 2),
    ],
)
def test_the_graph_fails_exactly_where_a_guard_does(form, condition, interpreter, tmp_path):
    class Branching(nn.Module):
        def forward(self, batch, *rest):
            return (
                batch["x"] + 1 if condition(batch["x"].shape[0], rest[0].shape[1]) else batch["x"]
            )

    shapes = {"batch": {"x": {0: AUTO}}, "rest": ({1: AUTO},)}
    program = compile_from(form, Branching(), ({"x": randn(6)}, randn(1, 4)), shapes, tmp_path)
    assert program.report.assumptions
    (graph,) = interpreter.graphs
    assert ops.check in [node.op for node in graph]
    for n in range(2, 13):
        for m in range(2, 13):
            x, y = randn(n), randn(1, m)
            if condition(n, m):
                assert_close(run_graph(graph, [x, y]), [x + 1])
            else:
                with pytest.raises(ld.LowerdeckError, match=r"torch\.export assumed|must be"):
                    program.run({"x": x}, y)


@pytest.mark.parametrize(
    ("form", "dim", "least"),
    [
        ("module", Dim("n", max=9), 1),
        ("module", AUTO, 1),
        ("module", 2 * Dim("half", min=1, max=5), 2),
        ("file", Dim("n", min=1, max=9), 1),
    ],
)
def test_an_ordinary_model_runs_at_its_minimum_size(form, dim, least, tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    program = compile_from(form, model, (randn(2, 6, 4),), ({1: dim},), tmp_path)
    assert not program.report.assumptions
    assert program.verify(randn(2, least, 4)).ok


@pytest.mark.parametrize(
    ("form", "function"),
    [
        ("module", lambda x: x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x),
        ("module", lambda x: x.clamp(max=50) if x.shape[1] == 1 else x + 0),
        ("module", lambda x: x.squeeze() * 2),
        ("module", lambda x: x[:, 1] * 2),
        ("file", lambda x: x.squeeze(1) * 2),
        ("program", lambda x: x.squeeze().sum(-1)),
    ],
)
def test_a_size_of_one_that_takes_another_path_is_ruled_out(form, function, tmp_path):
    shapes = (({1: Dim("n", min=1, max=9)},),)
    program = compile_from(form, as_module(function), (torch.zeros(3, 5),), shapes, tmp_path)
    assert program.report.assumptions == ["inputs_0.shape[1] >= 2"]
    assert program.verify(randn(3, 2)).ok
    with pytest.raises(ld.LowerdeckError, match="Axis 1 may be 1 only if"):
        program.run(randn(3, 1))


def test_a_declared_minimum_stays():
    program = ld.compile(
        nn.Tanh(), (randn(4),), "toy", dynamic_shapes=({0: Dim.AUTO(min=2, max=9)},)
    )
    with pytest.raises(ld.LowerdeckError, match="must be"):
        program.run(randn(1))


def test_a_branch_on_an_empty_input_rules_out_only_that():
    model = as_module(lambda x: x.sum() if x.shape[0] > 0 else torch.tensor(-1.0))
    program = ld.compile(model, (randn(4),), "toy", dynamic_shapes=(({0: Dim("n", max=9)},),))
    assert program.verify(randn(1)).ok
    with pytest.raises(ld.LowerdeckError, match="may be 0 only if"):
        program.run(randn(0))


def test_sizes_that_are_wrong_only_together():
    model = as_module(lambda x: x * 2 if x.numel() > 1 else x)
    shapes = (({0: Dim("n", min=1, max=9), 1: Dim("m", min=1, max=9)},),)
    program = ld.compile(model, (randn(4, 3),), "toy", dynamic_shapes=shapes)
    assert program.verify(randn(1, 2)).ok
    assert program.verify(randn(2, 1)).ok
    with pytest.raises(ld.LowerdeckError, match=r"shape\[0\] > 1 or .*shape\[1\] > 1"):
        program.run(randn(1, 1))


def test_a_branch_at_one_that_writes_state_leaves_the_model_alone():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, x):
            y = x + self.steps
            if x.shape[0] == 1:
                self.steps += 1
            return y

    model = Decoder()
    program = ld.compile(model, (randn(4),), "toy", dynamic_shapes=({0: Dim("n", max=9)},))
    assert model.steps == 0
    assert program.report.assumptions == ["x.shape[0] >= 2"]


class Centred(nn.Module):
    def forward(self, x):
        _, length, channels = x.shape
        if channels == 1 or length == 1:
            return x
        return x - x.mean(1, keepdim=True)


class CentredByAHelper(nn.Module):
    def forward(self, x):
        return self.centre(x) * 2

    def centre(self, x):
        return x - x.mean(1, keepdim=True) if 1 < x.size(-2) else x  # noqa: SIM300


@pytest.mark.parametrize(("form", "model"), [("file", Centred()), ("program", CentredByAHelper())])
def test_a_saved_programs_branch_is_found_in_its_source(form, model, tmp_path):
    shapes = ({0: Dim("batch", max=4), 1: Dim("length", max=9)},)
    program = compile_from(form, model, (randn(2, 5, 3),), shapes, tmp_path)
    assert program.report.assumptions == ["x.shape[1] >= 2"]
    assert program.verify(randn(1, 2, 3)).ok


def test_a_guard_of_a_later_phase_applies_only_from_that_phase_on():
    class EvenAfterTheFirstCall(nn.Module):
        has_started = False

        def forward(self, x):
            is_doubled, self.has_started = self.has_started and x.shape[0] % 2 == 0, True
            return x * 2 if is_doubled else x + 1

    program = ld.compile(EvenAfterTheFirstCall(), (randn(4),), "toy", dynamic_shapes=({0: AUTO},))
    odd, even = randn(3), randn(6)
    assert_close(program.run(odd), odd + 1)
    assert_close(program.run(even), even * 2)
    with pytest.raises(ld.LowerdeckError, match="% 2"):
        program.run(odd)
