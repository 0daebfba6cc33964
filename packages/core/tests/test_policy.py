"""A quantization policy, as a backend from outside this repository states it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.backend import (
    Fallback,
    Floats,
    LoweringTable,
    Policy,
    Quantizable,
    Route,
    Scheme,
    Target,
    constant_weights,
    lowering,
    support_rule,
)
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import Precision, Trait, ops
from lowerdeck.ir.op import REGISTRY
from lowerdeck.passes import apply_rewrites, rewrite
from lowerdeck.report import operator_page
from lowerdeck.testing import as_module, assert_close

EVERY_OPERATOR = lowering(*REGISTRY.values())(print)
CPU = Fallback(LoweringTable(lowerings=[EVERY_OPERATOR]), lambda node: 1.0)


@support_rule
def few_outputs(node):
    """It has at most 64 outputs."""
    count = node.output.shape[-1]
    return None if count <= 64 else f"it has {count}"


@support_rule
def is_quantized(node):
    """Its result is quantized."""
    return None if node.output.quant else "it is float"


@support_rule
def is_float(node):
    """Its result is float."""
    return "it is quantized" if node.output.quant else None


ACCELERATOR = Policy(
    [
        Quantizable(Route.REWRITE, [ops.linear], [constant_weights, few_outputs]),
        Quantizable(Route.REWRITE, [ops.tanh, Trait.MOVEMENT]),
    ],
    Floats.FALLBACK,
)
ANY_OPERATOR = Policy([Quantizable(Route.DECOMPOSE)], Floats.NONE)


@pytest.fixture
def compile_with(toy, install):
    """Return a function that compiles under a policy, and gives the program and its graph."""

    def compile_with(policy, model, x, lowerings=(EVERY_OPERATOR,), fallback=None, **options):
        schemes = [Scheme("int8", torch.int8, policy=policy)]
        target = Target("outside", "", "ticket", "interpreter", schemes=schemes, fallback=fallback)

        class Plugin:
            @hookimpl
            def register_targets(self):
                return [target]

            @hookimpl
            def register_lowerings(self, target):
                return list(lowerings) if target.name == "outside" else []

        install(Plugin())
        quantize = ld.Quantize("int8", [(x,)], **options)
        return ld.compile(as_module(model), (x,), "outside", quantize=quantize), toy.graphs[-1]

    return compile_with


def result_types(graph, *operators):
    return [node.output.dtype for node in graph if node.op in operators]


def perceptron(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).eval()


def test_by_default_the_lowerings_decide(compile_with):
    lowerings = [
        lowering(ops.linear, rules=[few_outputs])(print),
        lowering(ops.linear, ops.tanh, rules=[is_float])(print),
        lowering(ops.quantize, ops.dequantize)(print),
    ]
    model, x = perceptron(8, 16, 100), randn(32, 8)
    program, graph = compile_with(Policy(), model, x, lowerings)
    assert result_types(graph, ops.linear, ops.tanh) == [torch.int8, torch.float32, torch.float32]
    assert_close(program.run(x), model(x).detach(), tolerance=0.03)


def test_one_rule_is_the_check_the_diagnostic_and_the_manual(compile_with):
    lowerings = [lowering(*REGISTRY.values(), rules=[is_quantized])(print)]
    model, x = perceptron(8, 16, 100), randn(32, 8)
    program, graph = compile_with(ACCELERATOR, model, x, lowerings, CPU)
    assert result_types(graph, ops.linear, ops.tanh) == [torch.int8, torch.int8, torch.float32]
    assert_close(program.run(x), model(x).detach(), tolerance=0.03)
    assert "outside requires that it has at most 64 outputs, but it has 100." in str(program.report)
    target = plugins.find_target("outside")
    page = operator_page(target, plugins.lowerings(target))
    assert "| `linear` | The weights are a constant. It has at most 64 outputs. |" in page


def test_the_user_cannot_quantize_what_no_row_accepts(compile_with):
    model, x = perceptron(8, 16, 100), randn(32, 8)
    _, graph = compile_with(ACCELERATOR, model, x, precision={"2": "int8"})
    assert result_types(graph, ops.linear) == [torch.int8, torch.float32]


@pytest.mark.parametrize(("route", "is_whole"), [(Route.REWRITE, True), (Route.DECOMPOSE, False)])
def test_the_route_says_whether_a_refused_node_is_decomposed(compile_with, route, is_whole):
    others = [op for op in REGISTRY.values() if op is not ops.layer_norm]
    lowerings = [lowering(ops.layer_norm, rules=[is_quantized])(print), lowering(*others)(print)]
    policy = replace(
        ANY_OPERATOR, table=[Quantizable(route, [ops.layer_norm]), *ANY_OPERATOR.table]
    )
    _, graph = compile_with(policy, lambda x: F.layer_norm(x, [8]), randn(32, 8), lowerings)
    assert any(node.op is ops.layer_norm for node in graph) == is_whole
    assert all(node.output.quant for node in graph if node.op in (ops.layer_norm, ops.mean))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        self.total += self.layer(x)
        return self.total.sin()


@pytest.mark.parametrize(
    ("floats", "io", "state", "last_operator"),
    [
        (Floats.NATIVE, torch.float32, torch.float32, torch.float32),
        (Floats.FALLBACK, torch.float32, torch.int8, torch.int8),
        (Floats.NONE, torch.int8, torch.int8, torch.int8),
    ],
)
def test_floats_say_how_much_is_quantized(compile_with, floats, io, state, last_operator):
    # The compile's own check would widen a sum that grows without bound.
    policy = replace(ANY_OPERATOR, floats=floats)
    _, graph = compile_with(policy, Accumulator(), randn(4, 8), check=False)
    assert {value.dtype for value in (*graph.inputs, *graph.outputs)} == {io}
    assert [value.dtype for value in graph.states] == [state]
    assert result_types(graph, ops.linear, ops.sin) == [torch.int8, last_operator]


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (torch.int16, {}, torch.int16),
        (torch.float32, {}, torch.float32),
        (torch.float32, {"tanh": "int8"}, torch.int8),
    ],
)
def test_result_type_makes_exceptions(compile_with, dtype, precision, expected):
    policy = replace(ANY_OPERATOR, result_type=lambda node: dtype if node.op is ops.tanh else None)
    _, graph = compile_with(policy, perceptron(8, 16, 4), randn(32, 8), precision=precision)
    assert result_types(graph, ops.linear, ops.tanh) == [torch.int8, expected, torch.int8]


@pytest.mark.parametrize(("quantizes", "bias"), [(True, torch.int32), (False, torch.float32)])
def test_constants_may_be_left_for_the_target_to_fold(compile_with, quantizes, bias):
    policy = replace(ANY_OPERATOR, quantizes_constants=quantizes)
    _, (layer,) = compile_with(policy, nn.Linear(8, 8), randn(32, 8))
    assert [x.dtype for x in layer.inputs] == [torch.int8, torch.int8, bias]


@pytest.mark.parametrize(("io", "expected"), [(None, torch.float32), ("int8", torch.int8)])
def test_integer_io_may_have_a_policy_of_its_own(compile_with, io, expected):
    policy = Policy([Quantizable(Route.REWRITE, [ops.linear])], for_integer_io=ANY_OPERATOR)
    _, graph = compile_with(policy, perceptron(8, 16, 4), randn(32, 8), io=io)
    assert result_types(graph, ops.tanh) == [expected]


def test_import_sets_precision_also_through_torchs_decompositions(imported):
    cell, head = nn.LSTMCell(4, 4), nn.Linear(4, 4)
    for module in (cell, head):
        module.requires_grad_(False)
    graph = imported(lambda x: head(cell(x)[0]), randn(2, 4))
    *in_cell, last = graph
    assert {node.precision for node in in_cell if node.op is ops.sigmoid} == {Precision.GATED}
    assert (last.op, last.precision) == (ops.linear, Precision.DEFAULT)


def test_a_rewrite_hands_precision_on(imported):
    @rewrite(ops.layer_norm)
    def to_other_nodes(b, node):
        return b.tanh(b.neg(node.inputs[0]))

    graph = imported(lambda x: F.layer_norm(x, [4]).sin(), randn(2, 4))
    apply_rewrites(graph, [to_other_nodes])
    assert [Precision.NORMALIZATION in node.precision for node in graph] == [True, True, False]
