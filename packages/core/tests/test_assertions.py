"""Assertions become checks, which pass and fail where PyTorch's do."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.export import Dim

from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.frontend.capture.lost_assertions import export_with_assertions
from lowerdeck.ir import ops, run_graph
from lowerdeck.ir.ops.checks import CheckFailedError
from lowerdeck.passes import simplify
from lowerdeck.testing import as_module

aten = torch.ops.aten


def graph_of(model, *inputs):
    program = export_with_assertions(lambda: torch.export.export(as_module(model), inputs))
    return import_program(program).graphs[0]


def asserting(assertion):
    def model(x):
        assertion(x)
        return x * 2

    return model


def on_item(condition):
    return asserting(lambda x: torch._check(condition(x[0].item())))


def in_a_branch(x):
    if not torch.compiler.is_exporting():
        return x * 2
    return torch.cond(x[1] > 0, on_item(lambda x: x >= 0), lambda x: x * 2, (x,))


def assign_under_mask(x):
    return torch.zeros(3).index_put((x > 0,), tensor([1.0, 2.0]))


def bags(offsets):
    return F.embedding_bag(tensor([0, 1, 2]), torch.eye(3), offsets)


def token():
    return aten._make_dep_token()


# A model, inputs that it takes, and inputs that it fails on.
CASES = {
    "async": (asserting(lambda x: torch._assert_async((x >= 0).all())), [[0.0, 1]], [[1.0, -1]]),
    "async_number": (asserting(lambda x: torch._assert_async(x[0], "zero")), [[3]], [[0]]),
    "async_any": (asserting(lambda x: torch._assert_async(x.any(), "none")), [[0, 1]], [[0, 0]]),
    "tensor_all": (asserting(lambda x: torch._check_tensor_all(x > 0)), [[1, 2]], [[1, 0]]),
    "flag": (on_item(lambda flag: flag), [[True]], [[False]]),
    "interval": (on_item(lambda n: (n > 0) & (n < 5)), [[1], [4]], [[0], [5]]),
    "one_value": (on_item(lambda n: n + 1 == 3), [[2]], [[1], [3]]),
    "sum": (
        asserting(lambda x: torch._check(x[0].item() + x[1].item() + 1 == 4)),
        [[1, 2], [5, -2]],
        [[1, 1]],
    ),
    "narrow": (lambda x: x.narrow(0, x[0].item(), 2), [[1, 5, 6], [-3, 5, 6]], [[2, 5, 6]]),
    "either": (on_item(lambda n: (n == 1) | (n == 3)), [[1], [3]], [[2]]),
    "not_equal": (on_item(lambda n: n != 2), [[1]], [[2]]),
    "multiple": (on_item(lambda n: n % 4 == 0), [[8], [-4]], [[6]]),
    # The float32 nearest to 0.1 is above it, and the one nearest to 0.7 is below.
    "above_a_tenth": (on_item(lambda x: x > 0.1), [[0.1]], [[0.09999999], [math.nan]]),
    "at_least": (on_item(lambda x: x >= 0.7), [[0.70000005]], [[0.7]]),
    "at_most": (on_item(lambda x: x <= 1), [[1.0]], [[1.5], [math.nan]]),
    "bound_in_a_branch": (in_a_branch, [[2.0, 1], [-1.0, -1]], [[-1.0, 1]]),
    "float_arithmetic": (on_item(lambda x: x * 2 - 1 < 3), [[1.5]], [[2.0]]),
    "range": (
        asserting(lambda x: torch.sym_constrain_range(x[0].item(), min=2, max=4)),
        [[2], [4]],
        [[1], [5]],
    ),
    "range_for_size": (
        asserting(lambda x: aten.sym_constrain_range_for_size(x[0].item(), max=4)),
        [[0], [4]],
        [[-1], [5]],
    ),
    "functional": (
        asserting(lambda x: aten._functional_assert_async.msg(x[0] > 0, "low", token())),
        [[1]],
        [[0]],
    ),
    "one_hot": (lambda x: F.one_hot(x, 3), [[0, 2]], [[0, 3], [-1, 0]]),
    "entropy": (lambda x: F.binary_cross_entropy(x, torch.ones(2)), [[0.5, 1]], [[0.5, 1.5]]),
    "repeats": (
        lambda x: torch.repeat_interleave(x, output_size=3),
        [[1, 2]],
        [[1, 1], [4, -1]],
    ),
    "mask": (assign_under_mask, [[1, 0, 1]], [[1, 0, 0], [1, 1, 1]]),
    "bags": (bags, [[0, 2]], [[1, 2], [0, 4]]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_assertion_fails_the_calls_that_break_it(name):
    model, valid, invalid = CASES[name]
    graph = graph_of(model, tensor(valid[0]))
    simplify(graph, 0)
    for x in map(tensor, valid):
        expected = x * 2 if name == "functional" else model(x)
        torch.testing.assert_close(run_graph(graph, [x])[0], expected)
    for x in map(tensor, invalid):
        with pytest.raises(CheckFailedError):
            run_graph(graph, [x])
    assert all(node.output.dtype != torch.float64 for node in graph)


def test_a_negative_index_fails_index_add_but_not_index_fill():
    def add(x, i):
        return x.index_add(1, i, x[:, :2], alpha=2)

    def fill(x, i):
        return x.index_fill(1, i, 9.0)

    x, valid, negative = torch.randn(2, 3), tensor([2, 0]), tensor([0, -1])
    assert run_graph(graph_of(fill, x, valid), [x, negative])[0].equal(fill(x, negative))
    graph = graph_of(add, x, valid)
    torch.testing.assert_close(run_graph(graph, [x, valid])[0], add(x, valid))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        run_graph(graph, [x, negative])


class Reading(torch.nn.Module):
    def forward(self, x):
        torch._assert((x >= 0).all(), "negative reading")
        return x * 2


def test_a_failure_gives_the_models_message_and_line():
    graph = graph_of(Reading(), torch.ones(3))
    with pytest.raises(CheckFailedError, match=r"negative reading\. At test_assertions\.py:\d+: t"):
        run_graph(graph, [-torch.ones(3)])


def test_an_assertion_is_checked_in_a_saved_program(tmp_path):
    model = as_module(asserting(lambda x: torch._check_tensor_all(x > 0)))
    torch.export.save(torch.export.export(model, (torch.ones(3),)), tmp_path / "model.pt2")
    (graph,) = import_program(torch.export.load(tmp_path / "model.pt2")).graphs
    run_graph(graph, [torch.ones(3)])
    with pytest.raises(CheckFailedError):
        run_graph(graph, [-torch.ones(3)])


def test_an_assertion_on_a_size_is_checked(imported):
    graph = imported(
        asserting(lambda x: torch._check(x.shape[0] % 3 == 0)),
        torch.ones(6),
        dynamic_shapes=(({0: Dim.AUTO(max=16)},),),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    run_graph(graph, [torch.ones(9)])
    with pytest.raises(CheckFailedError):
        run_graph(graph, [torch.ones(8)])


def test_an_assertion_on_a_size_from_data_is_checked():
    graph = graph_of(asserting(lambda x: torch._check(x.nonzero().shape[0] > 1)), torch.ones(3))
    run_graph(graph, [torch.tensor([1.0, 0.0, 1.0])])
    with pytest.raises(CheckFailedError, match="at least 2"):
        run_graph(graph, [torch.tensor([1.0, 0.0, 0.0])])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * (x[0] > 0).item(),
        lambda x: F.one_hot(torch.arange(x.shape[0]), 16) * x[0],
        asserting(lambda x: x[x > 0]),
    ],
    ids=["flag", "positions", "unused_selection"],
)
def test_a_condition_that_is_proved_needs_no_check(imported, model):
    graph = imported(model, torch.ones(6), dynamic_shapes=(({0: Dim("n", max=16)},),))
    simplify(graph, 0)
    assert all(node.op is not ops.check for node in graph)
