"""State, checks, indices and shapes, on LiteRT with and without XNNPACK, and on Micro."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.cli import main
from lowerdeck.ir import ops
from lowerdeck.testing import as_module, assert_close, check


class Stream(nn.Module):
    """A causal convolution with a history that starts at ones, a counter, and a ring of results."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("history", torch.ones(1, 4, 2))
        self.register_buffer("ring", torch.zeros(3, 4))
        self.register_buffer("count", torch.tensor([7]))

    def forward(self, x):
        window = torch.cat([self.history, x], 2)
        self.history.copy_(window[..., -2:])
        self.ring[self.count % 3] = self.conv(window).mean(2)
        self.count += 1
        return self.ring + 0, self.count + 0


@pytest.mark.parametrize("io", [None, "float", "int8"])
def test_state_lives_in_variables_starts_at_its_values_and_is_reset(target, io):
    calls = [(randn(1, 4, 5),) for _ in range(8)]
    quantize = io and ld.Quantize("int8", calls, io=io)
    model = Stream().requires_grad_(False)
    program = check(model, *calls[0], then=calls[1:], target=target, quantize=quantize)
    assert [tensor.side for tensor in program.report.file_io] == ["input", "output", "output"]
    assert program.report.kernel_calls["READ_VARIABLE"] == 3
    assert program.verify().ok
    program.reset()
    assert_close(program.run(*calls[0]), model(*calls[0]), 0.04)


def test_a_cache_of_zeros_takes_no_room_in_the_file(target):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(512, 64))

        def forward(self, position, row):
            return self.rows.index_copy_(0, position, row).sum(1)

    first, second = ((torch.tensor([position]), randn(1, 64)) for position in (3, 511))
    assert check(Cache(), *first, then=[second], target=target).report.file_bytes < 5000


def test_an_input_that_the_model_writes_is_a_further_output(target):
    program = check(lambda x, y: x.add_(y).sum(), randn(4), randn(4), target=target)
    assert "the new value of" in program.report.file_io[-1].conversion


def test_outputs_may_be_inputs_constants_literals_or_empty(target):
    check(lambda x: (x, x, torch.arange(3), None, 2.5, x[:0], x.sum()), randn(4), target=target)


def test_a_branch_or_a_loop_may_return_constants(target):
    def constants(x):
        return torch.ones(4), torch.arange(3), torch.tensor(2.5), torch.tensor([True, False])

    def computed(x):
        return x * 2, x[:3].long(), x.sum(), x[:2] > 0

    def model(x):
        _, last = torch.while_loop(
            lambda count, _: count < x[0], lambda count, _: (count + 1, torch.ones(4)), (x[1], x)
        )
        return *torch.cond(x[0] > 0, computed, constants, (x,)), last

    calls = [(torch.tensor([sign, 0.5, -2.0, 3.0]),) for sign in (-1.0, 2.0, -1.0, -1.0)]
    program = check(model, *calls[0], then=calls[1:], target=target)
    # An interpreter that has mixed up its memory crashes only when it is deleted.
    for call in calls:
        program.reset()
        assert_close(program.run(*call), model(*call))


def test_a_failed_assertion_fails_the_call_with_its_message(target):
    def model(x):
        torch._assert_async((x > -9).all(), "too low")
        torch._assert_async(x.sum() < 100, "too high")
        return x * 2

    program = check(model, randn(4), target=target)
    for value, message in [(-10.0, "too low"), (50.0, "too high")]:
        with pytest.raises(ops.CheckFailedError, match=message):
            program.run(torch.full([4], value))
    assert_close(program.run(torch.ones(4)), torch.full([4], 2.0))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.index_copy(0, i[1:], x[:1]),
        lambda x, i: x.index_copy(0, i, x[:2]),
    ],
    ids=["rows", "columns", "one write", "two writes"],
)
def test_an_index_out_of_range_fails_the_call(target, model):
    x = randn(5, 5)
    program = check(model, x, torch.tensor([4, 0]), target=target)
    for index in (5, -6):
        with pytest.raises(ld.LowerdeckError, match=r"out of (range|bounds)"):
            program.run(x, torch.tensor([1, index]))


def test_tensors_of_many_axes(target):
    def model(x, y):
        moved = x.permute(6, 4, 2, 0, 5, 3, 1), x[:, 1:, :, :, ::2], torch.cat([x, x], 3)
        reduced = x.sum((1, 4)), x.amax(2), x.argmin(4), x.cumsum(1), x.softmax(-1)
        return *moved, *reduced, x * y, torch.where(y > 0, x, y), x @ x.mT, F.pad(x, (1, 0, 0, 2))

    check(model, randn(2, 3, 2, 2, 3, 2, 2), randn(2, 1, 2, 1, 3, 1, 2), target=target)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_attention_with_a_row_that_is_all_masked(target, fill):
    head, mask = nn.Linear(4, 4), torch.full((5, 5), fill).triu()

    class Attention(nn.Sequential):
        def forward(self, x, mask):
            return self[0](F.scaled_dot_product_attention(x, x, x, mask))

    check(Attention(head), randn(1, 2, 5, 4), mask, target=target)


@pytest.mark.parametrize("loop_steps", [True, False])
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_a_recurrent_layer_is_a_loop_unless_it_is_unrolled(target, scheme, loop_steps):
    layer, options = nn.LSTM(6, 16, bidirectional=True), {"loop_steps": loop_steps}
    program = check(layer, randn(4, 2, 6), target=target, quantize=scheme, options=options)
    assert program.report.kernel_calls.get("WHILE", 0) == 2 * loop_steps


@pytest.mark.parametrize("name", ["litert", "tflite-micro"])
def test_the_command_inspects_and_runs_a_saved_file(saved, tmp_path, name):
    model, x = Stream().eval().requires_grad_(False), randn(1, 4, 5)
    program = ld.compile(model, (x,), name)
    path = str(saved(program))
    facts = json.loads(CliRunner().invoke(main, ["inspect", path, "--json"]).stdout)
    assert facts["runtime"] == {"litert": "LiteRT", "tflite-micro": "TensorFlow Lite Micro"}[name]
    assert facts["operators"] == program.report.kernel_calls
    assert sorted(facts["state"]) == ["count", "history", "ring"]
    np.savez(tmp_path / "inputs.npz", x=x.numpy())
    printed = CliRunner().invoke(main, ["run", path, str(tmp_path / "inputs.npz"), "--json"]).stdout
    assert_close(list(map(torch.tensor, json.loads(printed).values())), model(x))


@pytest.mark.long
def test_compiling_imports_no_runtime():
    script = """
import sys, torch, lowerdeck
for target in ("litert", "tflite-micro"):
    lowerdeck.compile(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),), target)
assert not {"ai_edge_litert", "tflite_micro", "tensorflow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float64_is_refused_with_its_reason(target):
    with pytest.raises(ld.UnsupportedError, match="but it is float64"):
        ld.compile(as_module(torch.sin), (randn(4).double(),), target)
