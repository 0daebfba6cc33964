"""A loop's step reads its contiguous slices as views, in a second call of the delegate."""

import pytest
import torch
from torch import nn, randn

from models.control_flow import scan


def slices_in(emitted_nodes):
    """Count the slices within a step, which has no axis of time."""
    return sum(kind == "slice" and fields["rank"] == 2 for kind, fields in emitted_nodes)


@pytest.mark.parametrize("steps", [3, 37])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_gates_are_views(check, emitted_nodes, layer, steps):
    model, x = layer(5, 7), randn(steps, 1, 5)
    with_views = check(model, x).run(x)
    assert not slices_in(emitted_nodes)
    with_copies = check(model, x, options={"gate_views": False}).run(x)
    assert slices_in(emitted_nodes)
    torch.testing.assert_close(with_views, with_copies, rtol=0, atol=0)


def test_gates_of_a_batch_are_not_contiguous(check, emitted_nodes):
    check(nn.LSTM(5, 7), randn(3, 2, 5))
    assert slices_in(emitted_nodes) == 4


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_dynamically_quantized_projection_follows_the_views(check_every_form):
    model = nn.LSTM(32, 64, proj_size=32)
    reports = check_every_form("step", model, randn(4, 1, 32), quantize="dynamic-int8")
    assert list(reports) == ["copies", "views"]


@pytest.mark.parametrize("steps", [2, 40])
def test_views_of_a_carried_value_that_starts_as_a_constant(check, emitted_nodes, steps):
    def step(rows, x):
        a, b, c, d = rows.split(1)
        return torch.cat([d + x, a * b.tanh(), c - a, b.sigmoid()]), c * x

    check(lambda xs: scan(step, torch.arange(12.0).view(4, 3) / 9, xs), randn(steps, 1, 3))
    assert not slices_in(emitted_nodes)
