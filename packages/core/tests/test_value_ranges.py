"""The interval analysis holds for every element that the interpreter computes."""

import random

import pytest
import torch

from lowerdeck.ir import Builder, Graph, TensorType, Value, run_graph
from lowerdeck.passes import value_range

SHAPE = (4, 16)
STEPS = [
    *(lambda b, x, y, name=name: getattr(b, name)(x, y) for name in ("add", "sub", "mul")),
    *(lambda b, x, y, name=name: getattr(b, name)(x, y) for name in ("maximum", "minimum")),
    lambda b, x, y: b.abs(x),
    lambda b, x, y: b.neg(x),
    lambda b, x, y: b.mul(x, x),
    lambda b, x, y: b.clamp(x, -9, 100),
    lambda b, x, y: b.clamp(x, low=3),
    lambda b, x, y: b.remainder(x, -7),
    lambda b, x, y: b.floor_div(x, b.where(b.less(y, 0), b.tensor(-2, x.dtype), 5)),
    lambda b, x, y: b.sub(x, b.mul(b.floor_div(x, 11), 11)),
    lambda b, x, y: b.where(b.less(x, y), x, 120),
    lambda b, x, y: b.broadcast(b.sum(x, axes=[1]), SHAPE),
    lambda b, x, y: b.cumsum(x, axis=1),
    lambda b, x, y: b.pad_axis(b.narrow(x, 0, 0, 3), 0, 1, 0, -100),
    lambda b, x, y: b.cast(b.broadcast(b.argmax(x, axes=[1]), SHAPE), x.dtype),
    lambda b, x, y: b.cast(b.cast(b.clamp(x, -120, 120), torch.float16), x.dtype),
]


def drawn(dtype):
    if dtype.is_floating_point:
        return (torch.randn(SHAPE) * 10.0 ** torch.randint(-8, 5, SHAPE)).to(dtype)
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, SHAPE) >> torch.randint(limits.bits, SHAPE)
    x[0, :2] = torch.tensor([limits.min, limits.max])
    return x.to(dtype)


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int32, torch.int64, torch.float16, torch.float32], ids=str
)
def test_random_graphs(dtype):
    pick = random.Random(0)
    torch.manual_seed(0)

    def observe(node, results):
        low, high = value_range(node.output)
        elements = results[0][results[0] == results[0]].tolist()
        assert all(low <= element <= high for element in elements), node

    for _ in range(40):
        graph = Graph(Value(TensorType(dtype, SHAPE)) for _ in range(2))
        b, values = Builder(graph), list(graph.inputs)
        for _ in range(12):
            values.append(pick.choice(STEPS)(b, *pick.choices(values[-3:], k=2)))
        graph.set_results(values[2:])
        run_graph(graph, [drawn(dtype), drawn(dtype)], observe=observe)


def test_a_chain_deeper_than_the_stack_keeps_exact_bounds():
    graph = Graph([Value(TensorType(torch.int8, (1,)))])
    b = Builder(graph)
    x = b.add(b.cast(graph.inputs[0], torch.int64), 2**60)
    for _ in range(2000):
        x = b.add(b.maximum(x, x), 1)
    assert value_range(x, depth=8) == (-(2**63), 2**63 - 1)
    assert value_range(x) == (2**60 + 1872, 2**60 + 2127)
