"""A TOSA file's inputs, outputs and state, what the report says of them, and reading it back."""

import importlib.util
import random

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.backend import LoweringTable
from lowerdeck.errors import FormatError
from lowerdeck.ir import Builder, Graph, Origin, TensorType, Value
from lowerdeck_tosa import api, reader
from lowerdeck_tosa.runner import RUNNER


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 5, 3)
        self.register_buffer("history", randn(1, 4, 2))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, chunk):
        window = torch.cat([self.history, chunk], dim=-1)
        self.history.copy_(window[..., -2:])
        return self.conv(window), self.calls.add_(1) * 2


@pytest.mark.parametrize("scheme", [None, "int8", "int16x8"])
def test_state_starts_right_carries_over_and_resets(scheme):
    first, *later = [(randn(1, 4, 6),) for _ in range(4)]
    program = testing.check(Streaming(), *first, then=later, target="tosa", quantize=scheme)
    assert program.verify().ok
    assert program.run(*first)[1] == 10
    program.reset()
    assert program.run(*first)[1] == 2


def test_report_lists_the_files_own_inputs_and_outputs(file_of):
    x = randn(1, 4, 6)
    quantize = ld.Quantize("int8", [(x,)])
    program = ld.compile(Streaming().eval(), (x,), target="tosa", quantize=quantize)
    file_io, contents = program.report.to_dict()["file_ends"], api.read(file_of(program))
    in_file = [(port.name, port.type) for port in (*contents.inputs, *contents.outputs)]
    assert in_file == [
        (each["name"], TensorType(getattr(torch, each["dtype"]), tuple(each["shape"])))
        for each in file_io
    ]
    by_name = {each["name"]: each for each in file_io}
    assert by_name["history"]["scale"] == by_name["history.next"]["scale"]
    assert by_name["output_1"]["dtype"] == "int32"
    for words in ("int64 in the model", "state, which starts at zero", "new value of `history`"):
        assert words in str(program.report)


def test_plain_float_io_needs_no_note_in_the_report():
    program = testing.check(torch.tanh, randn(3), target="tosa")
    assert "converts" not in str(program.report)
    assert program.report.fallbacks == []


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_unused_written_repeated_and_constant_io(check, scheme):
    def model(x, unused, written, factor):
        written.add_(x)
        y = x * factor
        return x, y, y, torch.ones(2), None, 3

    check(model, randn(40), randn(2), randn(40), 2.5, quantize=scheme)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_channels_last_needs_no_transpose(check, scheme):
    x = randn(2, 3, 6, 5).to(memory_format=torch.channels_last)
    assert "TRANSPOSE" not in check(nn.Conv2d(3, 4, 3), x, quantize=scheme)


def test_same_model_same_bytes(file_of):
    model, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), randn(3, 1, 8)
    first, second = (
        file_of(ld.compile(model, (x,), target="tosa", quantize=ld.Quantize("int8", [(x,)])))
        for _ in range(2)
    )
    assert first == second


def test_memory_is_reported():
    memory = testing.check(nn.Linear(100, 50), randn(8, 100), target="tosa").report.memory
    assert memory.arena_bytes == 4 * 8 * (100 + 50)
    assert memory.constant_bytes == pytest.approx(4 * 101 * 50, abs=16)


def test_another_backend_encodes_a_graph_and_anyone_runs_it(tmp_path):
    x = Value(TensorType(torch.float32, (2, 3)))
    graph = Graph([x])
    y = Builder(graph, origin=Origin("exp", "head.act")).exp(x)
    lowerings = LoweringTable(api.RULES, api.LOWERINGS)
    encoded = api.encode(graph, [("x", x)], [("y", y)], lowerings)
    assert encoded.origins["y"].module == "head.act"

    given, path = randn(2, 3), tmp_path / "plain.tosa"
    path.write_bytes(encoded.data)
    testing.assert_close(api.ReferenceModel(encoded.data).run([given]), given.exp())
    testing.assert_close(RUNNER.open(path).run([given]), given.exp())
    description = reader.describe(path)
    assert (description.details["version"], description.inputs[0].name) == ("1.0.0", "x")


def test_damaged_files_are_refused(tmp_path, file_of):
    data = file_of(ld.compile(Streaming().eval(), (randn(1, 4, 6),), target="tosa"))
    path, rng = tmp_path / "damaged.tosa", random.Random(0)
    for length in (8, 20, 400, len(data) // 2, len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(FormatError, match=r"not a readable \.tosa file"):
            reader.describe(path)
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(16, len(data))] ^= rng.randrange(1, 256)
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"corrupt|truncated"):
            reader.describe(path)


def test_running_without_the_reference_model_names_the_extra(monkeypatch):
    program = ld.compile(nn.Tanh().eval(), (randn(3),), target="tosa")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ld.LowerdeckError, match=r"lowerdeck-tosa\[run\]"):
        program.run(randn(3))
