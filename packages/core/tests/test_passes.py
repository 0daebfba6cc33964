"""Simplification, the shared decompositions and the rewrite driver."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import check_graph, ops, run_graph
from lowerdeck.passes import apply_rewrites, rewrite, simplify
from lowerdeck.passes.decompositions import DECOMPOSITIONS
from lowerdeck.testing import as_module, assert_close


@pytest.fixture
def simplified(imported):
    """Return a function that simplifies a model, checks its results and counts its operators."""

    def simplified(model, *inputs):
        graph = imported(model, *inputs)
        simplify(graph, fold_limit_bytes=1 << 20)
        check_graph(graph)
        with torch.no_grad():
            assert_close(run_graph(graph, inputs), as_module(model)(*inputs))
        return Counter(node.op.name for node in graph)

    return simplified


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gate = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Conv2d(8, 4, 1),
            nn.Conv2d(4, 4, 1),
        )
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return x + self.second(F.pad(torch.cat([x, y], 1)[..., 1:], (1, 0)))


def test_a_cnn_keeps_one_transpose_and_no_batch_norm(simplified):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), Block(), nn.GroupNorm(2, 4), Block(), nn.Flatten(), nn.Linear(120, 2)
    )
    assert simplified(model, randn(2, 3, 5, 6))["transpose"] == 1
    assert simplified(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), randn(2, 4, 1, 1)) == {
        "conv": 1,
        "reshape": 2,
    }


def test_patches_reach_a_transformer_without_a_transpose(simplified):
    conv = nn.Conv2d(3, 8, 2, 2)
    assert (
        simplified(lambda x: conv(x).flatten(2).transpose(1, 2), randn(1, 3, 4, 6))["transpose"]
        == 1
    )


def test_layout_never_adds_transposes(simplified):
    def model(x, y):
        z = x.t() + y
        return z.exp(), z.sin(), z.cos()

    assert simplified(model, randn(3, 4), randn(4, 3))["transpose"] == 1


def test_duplicates_and_constants_are_computed_once(simplified):
    def model(x):
        return (x.tanh() + torch.arange(3.0).exp()) * (x.tanh() + torch.arange(3.0).exp())

    assert simplified(model, randn(3)) == {"tanh": 1, "add": 1, "mul": 1}


def test_zero_and_minus_zero_are_not_merged(simplified):
    assert (
        simplified(
            lambda x: (1 / F.pad(x, (1, 0), value=0.0), 1 / F.pad(x, (1, 0), value=-0.0)), randn(2)
        )["pad"]
        == 2
    )


def test_a_mask_that_hides_nothing_is_dropped(simplified):
    def model(x):
        mask = (torch.arange(5)[:, None] >= 0).expand(1, 5, 5)
        return F.scaled_dot_product_attention(x, x, x, mask)

    assert simplified(model, randn(2, 5, 4)) == {"attention": 1}


def test_an_infinite_scale_is_not_folded_into_weights(simplified):
    layer = nn.Linear(3, 2)
    assert simplified(lambda x: layer(x) * torch.inf, randn(3)) == {"linear": 1, "mul": 1}


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.LayerNorm(5), (2, 5)),
        (nn.GRU(3, 4, bidirectional=True), (5, 2, 3)),
        (nn.LSTM(3, 4), (5, 2, 3)),
        (nn.Conv3d(2, 3, 2, 2, 1), (1, 2, 4, 5, 3)),
        (nn.ConvTranspose2d(2, 4, 3, 3, 3, 2, groups=2), (1, 2, 4, 5)),
        (lambda x: F.scaled_dot_product_attention(x, x[:1], x[:1], is_causal=True), (2, 3, 4)),
        (lambda x: (x[::2, 1::3], x.amin(0), x**-3, F.hardswish(x), x.log_softmax(1)), (5, 7)),
    ],
    ids=lambda item: type(item).__name__,
)
def test_each_decomposition_alone_keeps_the_results(imported, model, shape):
    x, applied = randn(shape), 0
    graph = imported(model, x)
    simplify(graph, fold_limit_bytes=0)
    expected, original = run_graph(graph, [x]), {node.op for node in graph}
    for decomposition in (each for each in DECOMPOSITIONS if original & set(each.roots)):
        graph = imported(model, x)
        simplify(graph, fold_limit_bytes=0)
        nodes = set(graph)
        once = rewrite(*decomposition.roots)(
            lambda b, node, nodes=nodes, each=decomposition: (
                each.function(b, node) if node in nodes else None
            )
        )
        applied += apply_rewrites(graph, [once])
        check_graph(graph)
        assert_close(run_graph(graph, [x]), expected)
    assert applied


def test_a_rewrite_keeps_the_origin_and_leaves_no_unused_nodes(imported):
    @rewrite(ops.tanh)
    def try_and_pass(b, node):
        b.exp(node.inputs[0])

    @rewrite(ops.tanh)
    def tanh_by_sigmoid(b, node):
        return b.sub(b.mul(b.sigmoid(b.mul(node.inputs[0], 2)), 2), 1)

    graph = imported(nn.Sequential(nn.Tanh()), randn(3))
    assert apply_rewrites(graph, [try_and_pass, tanh_by_sigmoid]) == 1
    assert [(node.op.name, node.origin.module) for node in graph] == [
        (name, "0") for name in ("mul", "sigmoid", "mul", "sub")
    ]


def test_faulty_rewrites_are_named(imported):
    @rewrite(ops.tanh)
    def for_ever(b, node):
        return b.tanh(node.inputs[0])

    @rewrite(ops.tanh)
    def shrinks(b, node):
        return b.narrow(node.inputs[0], 0, 0, 1)

    for faulty in (for_ever, shrinks):
        with pytest.raises(InvalidGraphError, match=faulty.name):
            apply_rewrites(imported(torch.tanh, randn(3)), [faulty])
