"""Recurrent layers take any number of steps up to a bound."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export._patches import register_lstm_while_loop_decomposition

import lowerdeck as ld
from lowerdeck import testing

MOST_STEPS = 40
STEPS = Dim("steps", max=MOST_STEPS)
LENGTHS = [9, 1, MOST_STEPS, 2, 16, 17, 31, 32, 3]
"""These lie on both sides of the ends of the loop's blocks, and short ones follow long ones."""


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def check_lengths(model, make_inputs, dynamic_shapes, lengths=LENGTHS, **options):
    """Check a model at several lengths, and that no kernel of the runtime does its arithmetic."""
    first, *others = map(make_inputs, lengths)
    options |= {"then": others, "dynamic_shapes": dynamic_shapes, "fallbacks": None}
    program = testing.check(model, *first, target="xnnpack", **options)
    kernels = {name.removeprefix("aten::").split(".")[0] for name in program.report.kernel_calls}
    assert kernels.isdisjoint({"addmm", "bmm", "sigmoid", "tanh", "mul", "add"})
    return program


LAYERS = {
    "lstm": lambda: nn.LSTM(6, 8),
    "gru": lambda: nn.GRU(6, 8, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(6, 8, nonlinearity="relu", bias=False),
    "projected": lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_any_number_of_steps(name):
    check_lengths(LAYERS[name](), lambda steps: (torch.randn(steps, 2, 6),), ({0: STEPS},))


def test_the_gates_of_a_small_gru_share_one_sum_and_one_sigmoid(emitted_nodes):
    check_lengths(nn.GRU(6, 8), lambda steps: (torch.randn(steps, 6),), ({0: STEPS},))
    kinds = [kind for kind, _ in emitted_nodes]
    assert (kinds.count("sigmoid"), kinds.count("add")) == (1, 3)


def test_a_given_state_and_a_dynamic_batch():
    def make_inputs(steps):
        batch = steps % 4 + 1
        return torch.randn(batch, steps, 6), tuple(torch.randn(2, 2, batch, 8))

    batch = Dim("batch", max=4)
    shapes = ({0: batch, 1: STEPS}, ({1: batch}, {1: batch}))
    check_lengths(nn.LSTM(6, 8, bidirectional=True, batch_first=True), make_inputs, shapes)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 16, batch_first=True), nn.Linear(16, 8)
        self.state = None

    def forward(self, x):
        history, self.state = self.lstm(x, self.state)
        return self.head(history), self.head(history[:, -1])


@pytest.mark.parametrize(
    "scheme", [None, long("int8"), "dynamic-int8", long("dynamic-int4"), long("fp16")]
)
def test_state_is_kept_across_calls_of_different_lengths(scheme):
    check_lengths(
        Streaming(), lambda steps: (torch.randn(1, steps, 6),), ({1: STEPS},), quantize=scheme
    )


def test_steps_that_a_mask_selects():
    class Voiced(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(6, 8)

        def forward(self, x, is_voiced):
            return self.gru(x[is_voiced])

    def make_inputs(steps):
        return torch.randn(MOST_STEPS, 6), torch.randperm(MOST_STEPS) < steps

    program = check_lengths(Voiced(), make_inputs, None)
    with pytest.raises(ld.LowerdeckError, match="needs at least one step"):
        program.run(*make_inputs(0))


@pytest.mark.long
def test_a_program_that_was_exported_in_torchs_own_context(tmp_path):
    model, shapes = nn.LSTM(6, 8).eval(), ({0: Dim("steps", min=2, max=MOST_STEPS)},)
    with register_lstm_while_loop_decomposition():
        exported = torch.export.export(model, (torch.randn(9, 1, 6),), dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "lstm.pt2")
    program = ld.compile(tmp_path / "lstm.pt2", target="xnnpack")
    testing.assert_close(program.run(x := torch.randn(23, 1, 6)), model(x))


def test_the_file_does_not_grow_with_the_bound():
    short, long_ = (
        ld.compile(
            nn.LSTM(6, 8).eval(),
            (torch.randn(9, 1, 6),),
            "xnnpack",
            dynamic_shapes=({0: Dim("steps", max=bound)},),
        )
        for bound in (100, 10_000)
    )
    assert long_.report.file_bytes < 1.05 * short.report.file_bytes


def test_a_sequence_beyond_the_bound_fails_the_call():
    program = check_lengths(nn.RNN(6, 8), lambda n: (torch.randn(n, 6),), ({0: STEPS},), [5])
    with pytest.raises(ld.LowerdeckError, match=r"must be float32\[1\.\.40, 6\]"):
        program.run(torch.randn(MOST_STEPS + 1, 6))
