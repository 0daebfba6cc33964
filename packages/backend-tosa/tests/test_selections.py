"""Selections on a target with static shapes: rewritten if that keeps the result, or refused."""

import pytest
import torch
import torch.nn.functional as F

import lowerdeck as ld
from lowerdeck import testing

WEIGHT = torch.linspace(-1, 1, 16).reshape(4, 4)


def calls():
    torch.manual_seed(0)
    return [(torch.randn(6, 4), torch.randperm(6) < count) for count in (3, 0, 6, 1)]


def roots_of_positives(x, mask):
    y = x.clone()
    y[x > 0] = x[x > 0].sqrt()
    y.T[1:3, mask] += 1
    return y


def added_at_their_rows(x, mask):
    rows, columns = torch.where(mask[:, None] & (x > 0))
    terms = F.linear(x[rows], WEIGHT).softmax(1) * x[rows, columns, None]
    return torch.zeros_like(x).index_add(0, rows, terms)


@pytest.mark.parametrize(
    "model",
    [
        roots_of_positives,
        added_at_their_rows,
        lambda x, mask: (x[mask].mean(), x[mask].mean(0), (x[mask] > 1).all()),
    ],
    ids=["written", "added", "reduced"],
)
def test_rows_that_are_computed_one_by_one_need_no_dynamic_size(model):
    first, *others = calls()
    testing.check(model, *first, then=others, target="tosa")


@pytest.mark.parametrize(
    "model",
    [
        lambda x, mask: x[mask],
        lambda x, mask: x[mask].softmax(0).sum(0),
        lambda x, mask: x[mask].cumsum(0).sum(0),
        lambda x, mask: x[mask][::2].sum(0),
        lambda x, mask: x[mask].T.reshape(-1, 4).sum(0),
        lambda x, mask: (x * 2, x[mask].shape[0]),
    ],
    ids=["returned", "softmax", "cumsum", "strided", "reshaped", "count"],
)
def test_any_other_selection_is_refused_with_its_line_and_the_way_out(model):
    class Model(torch.nn.Module):
        def forward(self, x, mask):
            return model(x, mask)

    with pytest.raises(ld.UnsupportedError, match="shapes are static") as refusal:
        ld.compile(Model(), calls()[0], "tosa")
    assert "test_selections.py:" in str(refusal.value)
    assert "torch.where" in str(refusal.value)
