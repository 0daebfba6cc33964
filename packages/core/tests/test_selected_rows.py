"""Pairing the rows that a quantized model selects with those of the float model."""

import pytest
import torch

from lowerdeck.ir import Symbol, TensorType, dims
from lowerdeck.quantize.quality.selected_rows import RowCount, match_rows

COUNT = dims.of(Symbol("n0", 0, 4000, from_data=True))
BOXES, SCORES = TensorType(torch.float32, (COUNT, 4)), TensorType(torch.float32, (COUNT,))


@pytest.mark.parametrize("seed", range(10))
def test_rows_that_both_sides_have_are_paired(seed):
    torch.manual_seed(seed)
    rows = torch.randn(60, 5)
    ours, theirs = torch.rand(2, 60) < 0.9
    noisy = rows + 0.02 * torch.randn(60, 5)
    (boxes, expected_boxes, count), (scores, expected_scores, _) = match_rows(
        [BOXES, SCORES], [noisy[ours, :4], noisy[ours, 4]], [rows[theirs, :4], rows[theirs, 4]]
    )
    assert count == RowCount(int(theirs.sum()), int((ours != theirs).sum()))
    assert torch.equal(torch.column_stack([boxes, scores]), noisy[ours & theirs])
    assert torch.equal(torch.column_stack([expected_boxes, expected_scores]), rows[ours & theirs])


def test_a_long_selection_is_paired_in_pieces():
    rows = torch.randn(2500, 4, generator=torch.Generator().manual_seed(0))
    ((actual, expected, count),) = match_rows([BOXES], [rows[3:]], [rows])
    assert torch.equal(actual, expected)
    assert not count.problem


@pytest.mark.parametrize(
    ("ours", "theirs", "is_wrong"), [(0, 0, 0), (0, 1, 0), (0, 9, 1), (9, 9, 1)]
)
def test_unrelated_rows_are_a_problem_unless_they_are_very_few(ours, theirs, is_wrong):
    torch.manual_seed(0)
    ((_, _, count),) = match_rows([BOXES], [torch.randn(ours, 4)], [torch.randn(theirs, 4)])
    assert bool(count.problem) == is_wrong
