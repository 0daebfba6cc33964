"""An operator belongs to the package that defines it, so plugins are free to choose any name."""

import importlib
import sys
from unittest import mock

import pytest
import torch

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import Builder, Graph, TensorType, Value, format_graph, ops, run_graph
from lowerdeck.ir.op import REGISTRY

SOURCE = '''
from lowerdeck.ir import operator

@operator(lambda x: x)
def {name}(x):
    """Multiplies by a constant."""
    return x * {factor}

def build(b, x):
    return b.{name}(x)
'''


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Return a function that defines one operator in a new module, until the test ends."""
    monkeypatch.syspath_prepend(tmp_path)

    def define(module, name, factor=1):
        path = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SOURCE.format(name=name, factor=factor))
        importlib.invalidate_caches()
        return importlib.import_module(module)

    with mock.patch.dict(REGISTRY):
        yield define
    for module in [name for name in sys.modules if name.startswith(("acme", "zenith"))]:
        del sys.modules[module]


def graph_of(*steps):
    """Return the graph that applies each `step(builder, value)` to the result of the last."""
    x = Value(TensorType(torch.float32, (1,)), name="x")
    graph = Graph([x])
    for step in steps:
        x = step(Builder(graph), x)
    graph.set_results([x])
    return graph


def test_two_plugins_define_one_name_and_each_builds_its_own(define):
    acme, zenith = define("acme", "amplify", 2), define("zenith", "amplify", 3)
    graph = graph_of(acme.build, zenith.build)
    assert [node.op for node in graph] == [acme.amplify, zenith.amplify]
    assert "= acme.amplify(%x)" in format_graph(graph, "forward")
    assert run_graph(graph, [torch.ones(1)], {})[0].item() == 6


def test_a_plugin_may_use_a_name_of_core_without_replacing_the_operator(define):
    acme = define("acme", "tanh")
    graph = graph_of(acme.build, lambda b, x: b.tanh(x))
    assert [node.op for node in graph] == [acme.tanh, ops.tanh]


def test_another_package_reaches_an_operator_by_name_while_the_name_is_unique(define):
    acme = define("acme", "amplify")
    assert [node.op for node in graph_of(lambda b, x: b.amplify(x))] == [acme.amplify]
    define("zenith", "amplify")
    with pytest.raises(AttributeError, match=r"may mean acme\.amplify or zenith\.amplify"):
        graph_of(lambda b, x: b.amplify(x))
    assert [node.op for node in graph_of(lambda b, x: b.apply(acme.amplify, x))] == [acme.amplify]


def test_an_unknown_operator_is_named_in_the_error():
    with pytest.raises(AttributeError, match="There is no operator `amplify`"):
        graph_of(lambda b, x: b.amplify(x))


def test_one_package_cannot_define_a_name_twice(define, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/__init__.py").touch()
    first = define("acme.first", "amplify")
    with pytest.raises(InvalidGraphError, match=r"acme\.first already defines .* acme\.amplify"):
        define("acme.second", "amplify")
    assert importlib.reload(first).amplify is REGISTRY["acme.amplify"]


def test_the_parts_of_a_namespace_package_have_a_namespace_each(define):
    first, second = define("acme.first", "amplify"), define("acme.second", "amplify")
    assert first.amplify.qualified_name == "acme.first.amplify"
    assert second.amplify.qualified_name == "acme.second.amplify"
