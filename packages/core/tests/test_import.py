"""Importing an exported program keeps its behaviour, with views, in-place writes and state."""

import copy
import io

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.frontend.capture.export import export_module, module_examples
from lowerdeck.ir import check_graph, ops, run_graph
from lowerdeck.passes import simplify
from lowerdeck.testing import as_module, assert_close, random_model


def assert_same_behaviour(graph, model, inputs, calls=2):
    """Assert that a graph matches the model in its outputs, written inputs and state."""
    reference, state = copy.deepcopy(model), {}
    for _ in range(calls):
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        with torch.no_grad():
            assert_close((run_graph(graph, ours, state), ours), (reference(*theirs), theirs))


@pytest.mark.parametrize("seed", range(100, 180))
def test_random_views_and_writes_match_eager_before_and_after_simplifying(imported, seed):
    model, inputs = random_model(seed)
    graph = imported(model, *inputs)
    assert_same_behaviour(graph, model, inputs)
    simplify(graph, fold_limit_bytes=1 << 20)
    check_graph(graph)
    assert_same_behaviour(graph, model, inputs)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("form", ["saved", "decomposed"])
def test_saved_and_decomposed_programs(form, seed):
    model, inputs = random_model(seed)
    program = torch.export.export(model, inputs)
    if form == "saved":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    else:
        program = program.run_decompositions()
    assert_same_behaviour(*import_program(program).graphs, model, inputs)


def unused_fill(x):
    y = x + 1
    y[:, :2] = 0
    return y


def view_taken_before_the_write(x):
    y = x + 1
    row = y[1]
    y.mul_(2)
    return row


def reshape_aliases_or_copies(x):
    y = x + 1
    y.reshape(-1).add_(1)
    y.t().reshape(-1).add_(10)
    y.to(torch.float32).add_(100)
    y.to(torch.float64).add_(1000)
    return y


def write_under_no_grad(x):
    y = x + 1
    with torch.no_grad():
        y[0] *= 3
    with torch.autocast("cpu", enabled=False):
        return y * 2


def write_through_expand(x):
    y = x + 1
    y.expand(2, 3, 4)[0, 1].zero_()
    return y


def write_through_as_strided(x):
    y = x.t() + 1
    y[1:].as_strided((2, 2), (5, 1)).neg_()
    return y


def out_arguments_and_metadata_changes(x):
    y, doubles = x + 1, x.double()
    torch.mul(x[0], x[1], out=y[2])
    y.add_(doubles).t_().unsqueeze_(0)
    return y


def decomposed_copy_is_no_view(x):
    y = x + 1
    torch.rot90(y, 4).add_(1)
    torch.nn.functional.pixel_shuffle(y[None], 1).add_(1)
    return y


def masked_assignment(x):
    y = x.clone()
    y[x > 0] = 2.0
    y[x[:, 0] > 0] = -1.0
    return y


@pytest.mark.parametrize(
    "function",
    [
        unused_fill,
        view_taken_before_the_write,
        reshape_aliases_or_copies,
        write_under_no_grad,
        write_through_expand,
        write_through_as_strided,
        out_arguments_and_metadata_changes,
        decomposed_copy_is_no_view,
        masked_assignment,
    ],
)
def test_writes(imported, function):
    x = randn(3, 4)
    assert_same_behaviour(imported(function, x), function, [x])


def test_type_promotion_is_explicit(imported):
    def model(small, index, flag):
        return (
            small + index,
            index / 2,
            index * 1.5,
            flag + flag,
            index < 2.5,
            flag.sum(),
            small + torch.tensor(1),
        )

    inputs = torch.arange(4, dtype=torch.uint8), torch.arange(4), torch.arange(4) > 1
    assert_same_behaviour(imported(model, *inputs), model, inputs)


class TwoNamesForOneBuffer(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.register_buffer("first", torch.arange(4.0))
        self.register_buffer("second", second(self.first))
        self.plain = torch.zeros(1)

    def forward(self, x):
        self.first.add_(x)
        self.plain.add_(1)
        return self.second * self.plain


def test_state_is_whatever_is_written_identified_by_its_memory(imported):
    model, x = TwoNamesForOneBuffer(lambda tensor: tensor), randn(4)
    graph = imported(model, x)
    assert len(graph.states) == 2
    assert_same_behaviour(graph, model, [x], calls=3)


def test_partly_shared_state_is_refused(imported):
    with pytest.raises(ld.UnsupportedError, match="`first` is written, and shares part"):
        imported(TwoNamesForOneBuffer(lambda tensor: tensor[1:]), randn(4))


def test_constants_share_memory_with_the_model(imported):
    model = nn.Linear(4, 4)
    (node,) = imported(model, randn(4))
    assert node.inputs[1].data.data_ptr() == model.weight.data_ptr()


def test_norms_lstms_and_attention_are_not_decomposed(imported):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm = nn.LayerNorm(4), nn.LSTM(4, 4)

        def forward(self, x):
            y = self.lstm(self.norm(x))[0]
            return nn.functional.scaled_dot_product_attention(y, y, y)

    modules = {node.op: node.origin.module for node in imported(Model(), randn(3, 2, 4))}
    assert (modules[ops.layer_norm], modules[ops.lstm], modules[ops.attention]) == (
        "norm",
        "lstm",
        "",
    )


def test_a_strided_convolution_has_a_bounded_size(imported):
    graph = imported(
        nn.Conv1d(1, 1, 1, 2), randn(1, 1, 9), dynamic_shapes=({2: Dim("n", min=4, max=21)},)
    )
    assert graph.outputs[0].type.with_ranges() == "float32[1, 1, 2..11]"


def test_one_tensor_given_for_two_inputs_stays_two_inputs():
    x = randn(3)
    program = export_module(as_module(torch.sub), module_examples((x, x), None), None)
    assert_close(run_graph(*import_program(program).graphs, [x, -x]), [2 * x])
