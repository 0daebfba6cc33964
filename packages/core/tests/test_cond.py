"""The branch of `torch.cond` that is not taken writes nothing, and cannot fail.

That holds for the nested graphs, and after predication for a target that has no branches.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import cond, nn, tensor
from torch.export import Dim

from lowerdeck.ir import ops, run_graph
from lowerdeck.ir.ops.checks import CheckFailedError
from lowerdeck.passes import apply_rewrites, simplify
from lowerdeck.passes.decompositions.control_flow import cond_by_predication
from lowerdeck.testing import assert_close


def in_both_forms(graph):
    """Yield a graph with its branches, and then predicated."""
    simplify(graph, 0)
    yield graph
    apply_rewrites(graph, [cond_by_predication])
    simplify(graph, 0)
    assert not any(node.subgraphs for node in graph)
    yield graph


def assert_matches(graph, model, calls):
    for form in in_both_forms(graph):
        reference, state = copy.deepcopy(model), {}
        for call in calls:
            ours, theirs = ([x.clone() for x in call] for _ in range(2))
            assert_close((run_graph(form, ours, state), ours), (reference(*theirs), theirs))


@pytest.fixture(autouse=True)
def _eager_cond(monkeypatch):
    """Eager `torch.cond` compiles its branches, which is slow. A Python `if` means the same."""

    def eager(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    def either(*arguments):
        return (torch.cond if torch.compiler.is_exporting() else eager)(*arguments)

    monkeypatch.setitem(globals(), "cond", either)
    with torch.no_grad():
        yield


class Ledger(nn.Module):
    """A model whose nested branches all write state or an input, whole and through views."""

    def __init__(self):
        super().__init__()
        self.register_buffer("book", torch.arange(6.0).view(2, 3))

    def forward(self, x):
        last_row = self.book[1]

        def credit(x):
            self.book[:, 0] += 1
            return cond(x[1] > 0, lambda x: x + self.book[1].mul_(2), lambda x: x.add_(5) * 2, (x,))

        def debit(x):
            before = self.book.sum(0)
            self.book.t()[2].sub_(x[:2])
            return before

        return cond(x[0] > 0, credit, debit, (x,)) + last_row


def test_only_the_branch_taken_writes(imported):
    signs = [(1, 1), (-1, 1), (1, -1), (-1, -1), (1, 1)]
    calls = [(tensor([first, second, 3.0]),) for first, second in signs]
    assert_matches(imported(Ledger(), *calls[0]), Ledger(), calls)


def every_failure(x, i):
    torch._assert_async((i < 4).all(), "too large")
    first = i[0].item()
    torch._check(first > 0)
    torch._check(first < 4)
    return (
        x[i].sum()
        + x[first]
        + x.narrow(0, first, 1).sum()
        + F.embedding(i, x[:, None]).sum()
        + x.gather(0, i).sum(),
        x.index_copy(0, i, x[:2]) + x.index_put((i,), x[:2], accumulate=True),
        x.scatter(0, i, 1.0) + x.scatter_add(0, i, x) + x.scatter_reduce(0, i, x, "amax"),
        x.masked_scatter(torch.arange(4) < i[0], x[:2]) + F.one_hot(i, 4).sum(0),
        9 // i + 9 % i + torch.fmod(i + 9, i) + torch.div(i + 9, i, rounding_mode="trunc"),
        (x / i[1]).sum() + (x / i[1]).long().sum(),
    )


def guarded(x, i):
    def nothing(x, i):
        return x.sum(), x + 1, x + 2, x + 3, i + 1, x.mean()

    return cond(((i > 0) & (i < 4)).all(), every_failure, nothing, (x, i))


def test_the_branch_not_taken_cannot_fail(imported):
    x = torch.arange(4.0)
    calls = [(x, tensor(i)) for i in ([1, 3], [40, 0], [-9, 0], [2, 1])]
    assert_matches(imported(guarded, *calls[0]), guarded, calls)


def test_the_branch_taken_still_fails(imported):
    def look_up(x, i):
        torch._assert_async(i[0] != 2, "two")
        return x[i]

    def model(x, i):
        return cond(x[0] > 0, look_up, lambda x, i: x[:1] + 1, (x, i))

    for graph in in_both_forms(imported(model, torch.ones(4), tensor([1]))):
        with pytest.raises(CheckFailedError, match="two"):
            run_graph(graph, [torch.ones(4), tensor([2])])
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            run_graph(graph, [torch.ones(4), tensor([4])])


def test_a_predicate_on_sizes_guards_a_lookup(imported):
    def model(x, table):
        def add_positions(x, table):
            return x + table[torch.arange(x.shape[0])]

        size = x.shape[0]
        return cond((size <= 4) & (size != 3), add_positions, lambda x, table: -x, (x, table))

    calls = [(torch.ones(size), torch.arange(4.0)) for size in (4, 3, 9, 2)]
    graph = imported(model, *calls[0], dynamic_shapes=(({0: Dim("n", max=16)}, None),))
    assert_matches(graph, model, calls)


class Switched(nn.Module):
    def __init__(self, is_on, indices):
        super().__init__()
        self.register_buffer("is_on", tensor(is_on))
        self.register_buffer("indices", tensor(indices))

    def forward(self, x):
        return cond(self.is_on, lambda x: x[self.indices + 1], lambda x: x[:2] * 2, (x,))


@pytest.mark.parametrize(("is_on", "indices"), [(True, [2, 0]), (False, [7, 0])])
def test_a_constant_predicate_leaves_one_branch(imported, is_on, indices):
    model, x = Switched(is_on, indices), torch.arange(4.0)
    graph = imported(model, x)
    assert_matches(graph, model, [(x,)])
    assert all(node.op is not ops.where for node in graph)


def test_constant_indices_in_range_need_no_guard(imported):
    model = Switched(True, [2, 0])
    model.forward = lambda x: cond(x[0] > 0, lambda x: x[model.indices], lambda x: -x[:2], (x,))
    *_, graph = in_both_forms(imported(model, torch.ones(4)))
    assert sum(node.op is ops.where for node in graph) == 1


def test_a_branch_may_return_an_integer(imported):
    def model(x):
        y, count = cond(x[0].item() > 0.1, lambda x: (x + 1, 2), lambda x: (x - 1, 5), (x,))
        return y * count

    calls = [(tensor([0.1]),), (tensor([0.0]),)]
    assert_matches(imported(model, *calls[0]), model, calls)
