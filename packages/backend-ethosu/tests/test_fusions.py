"""Adjacent operators, which Vela may fuse into one operation, keep their results."""

import pytest
import torch
import torch.nn.functional as F

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check_random_graph
from lowerdeck_ethosu import emitter
from lowerdeck_ethosu.workarounds import stream_check
from tests.ethosu_reference import beside_reference_model

FILTERS = torch.linspace(-1, 1, 8 * 8 * 9).cos().reshape(8, 8, 3, 3) / 9
GAINS = torch.linspace(0.5, 4, 8).reshape(8, 1, 1)

MOVES = {
    "slice_rows": lambda x: x[:, :, 1:-1],
    "slice_columns": lambda x: x[..., 2:],
    "slice_batch": lambda x: x[1:],
    "concat": lambda x: torch.cat([x, x.amax(2, keepdim=True)], 2),
    "pad": lambda x: F.pad(x, (1, 2, 2, 0), value=0.5),
    "repeat": lambda x: x.repeat(1, 1, 1, 2),
    "transpose": lambda x: x.transpose(2, 3),
    "max_pool": lambda x: F.max_pool2d(x, 2, 1, 1),
    "amin": lambda x: x.amin(2, keepdim=True).expand(-1, -1, 3, -1),
}
OPERATORS = {
    "conv": lambda x: F.conv2d(x, FILTERS, padding=1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "gains": lambda x: x * GAINS,
    "square": lambda x: x * (x + 1).flip(2),
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(1),
    "amax": lambda x: x.amax(3, keepdim=True).repeat(1, 1, 1, 3),
    "amin": lambda x: x.amin(1, keepdim=True) * 3,
    "sum": lambda x: x.sum(1, keepdim=True),
    "matmul": lambda x: x @ x.mT,
}


@pytest.mark.parametrize("move", MOVES)
def test_data_movement_before_and_after_each_operator(move):
    def model(*images):
        pairs = zip(OPERATORS.values(), images, strict=True)
        return [MOVES[move](operator(MOVES[move](x))) for operator, x in pairs]

    inputs = tuple(torch.randn(3, 8, 6, 7).to(memory_format=torch.channels_last) for _ in OPERATORS)
    exported = torch.export.export(as_module(model), inputs)
    quantize = ld.Quantize("int8", [inputs], ranges="minmax")
    for npu in ("ethos-u55-64", "ethos-u85-256"):
        with beside_reference_model():
            program = ld.compile(
                exported, target=npu, quantize=quantize, strict=True, optimize="size"
            )
            assert_close(program.run(*inputs), model(*inputs), 0.1)


@pytest.mark.parametrize("npu", ["ethos-u55-32", "ethos-u55-64"])
def test_a_table_is_loaded_again_after_a_transpose(check, npu):
    def model(x):
        return x.amin(0).permute(1, 2, 0).reshape(4, 30).amin(0)

    check(model, torch.randint(-128, 128, (3, 4, 5, 6), dtype=torch.int8), target=npu)


def padded_gains(x):
    return MOVES["pad"](x) * GAINS


def test_an_unknown_fault_is_found_while_compiling_and_worked_around(check, monkeypatch):
    monkeypatch.setattr(emitter, "rescale_at_risk", lambda *_: None)
    x = torch.randn(1, 8, 6, 7).to(memory_format=torch.channels_last)
    check(padded_gains, x, target="ethos-u55-128", quantize="int8")

    monkeypatch.setattr(emitter, "can_be_separated", lambda *_: False)
    with pytest.raises(ld.UnsupportedError, match=r"`mul` cannot be compiled(?s:.*)precision="):
        check(padded_gains, x, target="ethos-u55-128", quantize="int8")


def test_a_sum_of_a_slice_is_right_without_the_check(check, target, monkeypatch):
    monkeypatch.setattr(stream_check.StreamCheck, "accepts", lambda *_: True)
    x = torch.randn(9, 16) + torch.linspace(0, 1, 16)
    check(lambda x: x.tanh()[2:, 4:].mean(1), x, target=target, quantize="int8")


@pytest.mark.parametrize("move", [lambda x: F.pad(x, (1, 2)), MOVES["repeat"]], ids=["pad", "tile"])
def test_a_rescale_between_two_moves_is_right_without_the_check(check, target, monkeypatch, move):
    monkeypatch.setattr(stream_check.StreamCheck, "accepts", lambda *_: True)

    def model(x):
        return torch.cat([move(x), x * 3], 3)

    check(model, torch.randn(1, 8, 6, 7), target=target, quantize="int8")


def test_a_fault_that_one_call_can_hide_is_found(target, monkeypatch):
    """In this graph, the mean of two numbers saturates for half of all inputs."""
    monkeypatch.setattr(emitter, "is_miscompiled_pair", lambda *_: False)
    check_random_graph(7327, target, "int8")
