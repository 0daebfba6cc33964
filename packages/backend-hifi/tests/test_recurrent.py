"""A recurrent layer is one loop, whatever its length, and its step runs on nnlib."""

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing

pytestmark = [
    pytest.mark.usefixtures("cc"),
    pytest.mark.filterwarnings("ignore:The tensor attributes"),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]

# Each has its scheme, its `io`, and the relative error that it stays within.
MODES = {
    "float": (None, None, 1e-5),
    "int8-fpu": ("int8", None, 0.01),
    "int8": ("int8", "int8", 0.03),
    "uint8": ("uint8", "uint8", 0.03),
    "int16x8": ("int16x8", "int16", 0.01),
}
LAYERS = {
    "lstm": lambda: nn.LSTM(6, 9, 2, bidirectional=True, proj_size=5, batch_first=True),
    "gru": lambda: nn.GRU(6, 7, bidirectional=True, bias=False, batch_first=True),
    "rnn": lambda: nn.RNN(6, 8, 2, batch_first=True),
    "relu": lambda: nn.RNN(6, 5, nonlinearity="relu", batch_first=True),
}
QUICK = {("lstm", "int8"), ("gru", "int16x8"), ("rnn", "int8-fpu"), ("relu", "uint8")}


def checked(model, make_inputs, mode, **options):
    """Compile a model, and compare the C's results with PyTorch's."""
    scheme, io, error = MODES[mode]
    batches = [make_inputs() for _ in range(4)]
    quantize = scheme and ld.Quantize(scheme, batches, io=io)
    program = ld.compile(model.eval(), batches[0], "hifi5", quantize=quantize, options=options)
    with torch.no_grad():
        testing.assert_close(program.run(*batches[0]), model(*batches[0]), error)
    return program


def source_of(program, folder):
    program.save(folder)
    return (folder / "model.c").read_text()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        pytest.param(kind, mode, marks=() if (kind, mode) in QUICK else pytest.mark.long)
        for kind in LAYERS
        for mode in MODES
    ],
)
def test_each_layer_and_direction_is_one_loop(self_test, tmp_path, kind, mode):
    layer = LAYERS[kind]()
    loops = layer.num_layers * (1 + layer.bidirectional)

    def make_inputs():
        hidden = 0.5 * randn(loops, 3, layer.proj_size or layer.hidden_size)
        return randn(3, 5, 6), (hidden, randn(loops, 3, 9)) if kind == "lstm" else hidden

    program = checked(layer, make_inputs, mode)
    assert source_of(program, tmp_path / "model").count("step < 5;") == loops
    if MODES[mode][1]:
        assert not [name for name in program.report.kernel_calls if "f32" in name]
    assert self_test(program) == 0


@pytest.mark.parametrize("mode", ["int8-fpu", pytest.param("int8", marks=pytest.mark.long)])
def test_a_longer_sequence_adds_work_but_no_code_or_constants(tmp_path, mode):
    lstm, sizes = nn.LSTM(8, 16), set()
    for steps in (12, 70):
        program = checked(lstm, lambda steps=steps: (randn(steps, 1, 8),), mode)
        report, source = program.report, source_of(program, tmp_path / "model")
        sizes.add((source.count("CALL("), report.memory.constant_bytes))
        (layer,) = [each for each in report.to_dict()["estimate"]["layers"] if each["macs"]]
        assert layer["macs"] == steps * 64 * (8 + 16)
        # The inputs' product is one call, ahead of the loop.
        calls = report.kernel_calls
        products = [calls[name] for name in calls if "matmul" in name or "pointwise" in name]
        assert sum(products) == steps + 1
        # The gates of all steps are never held in float.
        assert report.memory.arena_bytes < steps * 64 * 4 + 1024
    assert len(sizes) == 1


@pytest.mark.parametrize("rounding", ["double", pytest.param("single", marks=pytest.mark.long)])
def test_an_integer_lstms_gates_and_cell_run_on_nnlib(self_test, rounding):
    program = checked(nn.LSTM(8, 16), lambda: (2 * randn(30, 1, 8),), "int16x8", rounding=rounding)
    calls = program.report.kernel_calls
    assert calls["xa_nn_vec_sigmoid_sym16s_sym16s"] == 3 * 30
    assert calls["xa_nn_vec_tanh_sym16s_sym16s"] == 2 * 30
    assert calls["xa_nn_lstm_cell_state_update_16"] == 30
    assert all(name.startswith("xa_nn_") for name in calls)
    assert self_test(program, sanitized=True) == 0


@pytest.mark.long
def test_a_cell_that_grows_large_keeps_its_accuracy():
    """Open gates let the cell count the steps, far past the range of a tanh's input."""
    lstm = nn.LSTM(4, 8)
    lstm.bias_ih_l0.data[:24] = torch.tensor([3.0, 6.0, 2.0]).repeat_interleave(8)
    program = checked(lstm, lambda: (randn(200, 1, 4),), "int16x8")
    assert program.report.kernel_calls["xa_nn_lstm_cell_state_update_16"] == 200
