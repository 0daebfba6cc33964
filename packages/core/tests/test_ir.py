"""The IR's text form, builder, checker and interpreter."""

import textwrap

import pytest
import torch

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import (
    Builder,
    Graph,
    State,
    TensorType,
    Value,
    check_graph,
    format_graph,
    run_graph,
)


def start(*shape):
    x = Value(TensorType(torch.float32, shape), name="x")
    graph = Graph([x])
    return graph, Builder(graph), x


def test_text_form():
    graph, b, x = start(2, 3)
    weight = Value.constant(torch.ones(4, 3), "weight")
    graph.set_results([b.clamp(b.mul(b.linear(x, weight), 0.5), low=0.0)])
    assert format_graph(graph, "forward") == textwrap.dedent("""\
        forward(%x: float32[2, 3]):
          %0: float32[2, 4] = linear(%x, @weight:float32[4, 3], float32[4]{0, 0, 0, 0})
          %1: float32[2, 4] = mul(%0, float32[1, 1]{0.5})
          %2: float32[2, 4] = clamp(%1, low=0.0, high=None)
          return %2""")


def test_builder_folds_constants_and_skips_no_ops():
    graph, b, x = start(2, 3)
    assert b.reshape(b.transpose(b.narrow(x, 1, 0, 3), (0, 1)), (2, 3)) is x
    assert b.add(b.constant([1.0, 2.0]), 1).data.tolist() == [2.0, 3.0]
    assert not list(graph)


def test_a_type_error_names_the_operator_and_operands():
    _, b, x = start(2, 3)
    with pytest.raises(InvalidGraphError, match=r"add\(float32\[2, 3\], float32\[1, 2\]\)"):
        b.add(x, b.constant([1.0, 2.0]))


def test_checker_finds_a_use_before_its_definition():
    graph, b, x = start(3)
    first = b.tanh(x)
    graph.set_results([Builder(graph, before=first.producer).exp(first)])
    with pytest.raises(InvalidGraphError, match=r"exp.*not defined before"):
        check_graph(graph)


def test_checker_finds_a_stale_type():
    graph, b, x = start(3)
    graph.set_results([b.tanh(x)])
    graph.replace_uses(x, b.constant([1.0]))
    with pytest.raises(InvalidGraphError, match=r"should be float32\[1\]"):
        check_graph(graph)


def test_erasing_follows_dead_operands():
    graph, b, x = start(3)
    kept = b.tanh(x)
    dead = b.neg(b.exp(kept))
    graph.set_results([kept])
    graph.erase_if_unused(dead.producer)
    assert list(graph) == [kept.producer]
    assert list(kept.users) == [graph.end]


def test_interpreter_carries_state():
    graph, b, x = start(2)
    total = Value(x.type)
    graph.states[total] = State("total", torch.ones(2))
    graph.set_results([total], {total: b.add(total, x)})
    state = {}
    results = [run_graph(graph, [torch.full((2,), 2.0)], state)[0][0].item() for _ in range(3)]
    assert results == [1, 3, 5]


@pytest.mark.parametrize(
    ("space", "window", "stride"),
    [((5, 3), (3, 3), (1, 2)), ((16, 3), (2, 2), (1, 3)), ((3, 16, 3), (2, 2, 2), (2, 1, 2))],
)
def test_interpreter_convolves_one_channel_into_one_column(space, window, stride):
    torch.manual_seed(0)
    image, weight, bias = torch.randn(2, *space, 1), torch.randn(16, *window, 1), torch.randn(16)
    geometry = {"stride": stride, "dilation": (1,) * len(space), "groups": 1}
    graph, b, x = start(*image.shape)
    constants = Value.constant(weight), Value.constant(bias)
    graph.set_results([b.conv(x, *constants, padding=((0, 0),) * len(space), **geometry)])

    convolve = torch.conv2d if len(space) == 2 else torch.conv3d
    exact = convolve(*(t.movedim(-1, 1).double() for t in (image, weight)), bias.double(), stride)
    torch.testing.assert_close(run_graph(graph, [image])[0], exact.movedim(1, -1).float())
