"""Slices move ahead of convolutions, which then compute only what is kept."""

import random

import pytest
import torch

from lowerdeck.ir import Builder, Graph, TensorType, Value, check_graph, ops, run_graph
from lowerdeck.passes import narrow_convolutions, slice_early


def random_conv(b, x, draw):
    window = [draw.randint(1, 3) for _ in range(2)]
    return b.conv(
        x,
        b.constant(torch.randn(2, *window, 2)),
        b.constant(torch.randn(2)),
        stride=[draw.randint(1, 2) for _ in window],
        padding=[(draw.randint(0, 2), draw.randint(0, 2)) for _ in window],
        dilation=[draw.randint(1, 4) for _ in window],
        groups=1,
    )


def random_slice(b, x, draw):
    axis, step = draw.randint(1, 2), draw.choice([1, 1, 2, 3])
    start = draw.randrange(x.shape[axis])
    return b.narrow(x, axis, start, draw.randint(1, len(range(start, x.shape[axis], step))), step)


def products(graph):
    return sum(node.arithmetic for node in graph if node.op is ops.conv)


@pytest.mark.parametrize(("narrow", "most_slices"), [(narrow_convolutions, 2), (slice_early, 1)])
def test_random_slices_of_convolutions_keep_their_values(narrow, most_slices):
    torch.manual_seed(0)
    draw, x, savings = random.Random(0), torch.randn(1, 30, 31, 2), 0
    for _ in range(100):
        graph = Graph([Value(TensorType.of(x))])
        b = Builder(graph)
        y = random_conv(b, b.tanh(random_conv(b, graph.inputs[0], draw)), draw)
        y = random_slice(b, y, draw) if draw.random() < 0.3 else y
        graph.set_results([random_slice(b, y, draw) for _ in range(draw.randint(1, most_slices))])
        expected, before = run_graph(graph, [x]), products(graph)
        narrow(graph)
        check_graph(graph)
        torch.testing.assert_close(run_graph(graph, [x]), expected, atol=1e-4, rtol=1e-4)
        assert products(graph) <= before
        savings += products(graph) < before
    assert savings > 25
