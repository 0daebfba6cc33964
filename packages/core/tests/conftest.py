"""Core is tested without any real backend, on a toy plugin that uses the ordinary hooks."""

import pytest
import torch

from lowerdeck import plugins
from lowerdeck.backend import Artifact, Description, Memory, Runner, Serializer, Target, lowering
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import check_graph, ops, run_graph
from lowerdeck.ir.op import REGISTRY
from lowerdeck.passes import Pass
from lowerdeck.testing import as_module


@pytest.fixture(autouse=True)
def _seeded_and_checked(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("LOWERDECK_CHECK", "1")


@pytest.fixture
def imported():
    """Return a function that imports a module or function, and gives its checked graph."""

    def imported(model, *inputs, **export_options):
        program = torch.export.export(as_module(model), inputs, **export_options)
        graph = import_program(program).methods["forward"].graph
        check_graph(graph)
        return graph

    return imported


@pytest.fixture
def install():
    """Return a function that registers a plugin until the end of the test."""
    installed = []
    yield lambda plugin: installed.append(plugins.manager().register(plugin))
    for name in installed:
        plugins.manager().unregister(name=name)


class ToySession:
    is_alive = True

    def __init__(self, graph):
        self.graph, self.state = graph, {}

    def run(self, inputs):
        return run_graph(self.graph, [x for x in inputs if torch.is_tensor(x)], self.state)


class ToyBackend:
    """A backend with a few operators, whose file only holds the index of a graph in `graphs`.

    Its runner looks that graph up and interprets it.
    """

    def __init__(self):
        self.graphs = []
        self.lowerings = [
            lowering(ops.add, ops.sub, ops.mul, ops.tanh, ops.mean, ops.rsqrt, ops.reshape)(print)
        ]

    def serialize(self, compilation):
        compilation.artifact = Artifact([str(len(self.graphs)).encode()], Memory(0, 0, 0))
        self.graphs += compilation.module.graphs

    @hookimpl
    def register_targets(self):
        return [Target("toy", "A toy.", serializer="ticket", runner="interpreter")]

    @hookimpl
    def register_lowerings(self, target):
        return self.lowerings if target.name == "toy" else []

    @hookimpl
    def register_serializers(self):
        def describe(path):
            return Description("ticket", [], [], {}) if path.suffix == ".ticket" else None

        return [
            Serializer("ticket", ".ticket", lambda: [Pass("serialize", self.serialize)], describe)
        ]

    @hookimpl
    def register_runners(self):
        def open_file(path):
            return ToySession(self.graphs[int(path.read_text())])

        return [
            Runner("interpreter", open_file, lambda description: description.format == "ticket")
        ]


@pytest.fixture
def toy(install):
    backend = ToyBackend()
    install(backend)
    return backend


@pytest.fixture
def interpreter(toy):
    """Return the toy backend, extended to accept every operator."""
    toy.lowerings = [lowering(*REGISTRY.values())(print)]
    return toy
