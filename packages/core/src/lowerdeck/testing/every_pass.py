"""Compiles IR for a target, and checks the result of every pass and of the file itself."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck import plugins
from lowerdeck.backend import Compilation, FunctionSession, Session, Signature, Target
from lowerdeck.backend.options import resolve_options
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.ir import Graph, Module, State, run_graph
from lowerdeck.loading import Loader
from lowerdeck.passes import Pass
from lowerdeck.pipeline import prepare
from lowerdeck.quantize import ConvertingSession, Quantize, Quantizer
from lowerdeck.report import Report, build_report
from lowerdeck.testing.checks import SCHEME_TOLERANCES, assert_close
from lowerdeck.testing.random_control_flow import RandomControlFlow
from lowerdeck.testing.random_models import random_model
from lowerdeck.verification import relative_error

Calls = Sequence[Sequence[torch.Tensor]]

_CALLS_FOR_STATE = 2
_CANCELLATION_ERROR = 1e-6
_GRAPH_STEPS = range(20, 3, -1)
_GRAPHS_TO_KEEP = 16


class PassByPassCheck:
    """A compilation whose graph is interpreted after each pass, and whose file is run at the end.

    `expected` holds PyTorch's results: for each call in turn, its outputs and then its inputs as
    the call leaves them. `io` is as `Quantize` takes it.

    From quantization on, results are compared with the interpreter's simulation of the quantized
    graph. A float result may differ from the simulation by as much as the simulation differs from
    PyTorch, plus the scheme's tolerance. Any other result must equal one of the two.
    """

    def __init__(
        self, calls: Calls, expected: Sequence[torch.Tensor], scheme: str | None, io: Any = None
    ) -> None:
        self._calls, self._expected, self._scheme = calls, expected, scheme
        self._quantize = Quantize(scheme, calls, io=io) if scheme else None
        self._simulated: Sequence[torch.Tensor] | None = None

    def run(self, load: Callable[[], Module], target: Target, options: Mapping[str, Any]) -> Report:
        """Compile the module that `load` builds, assert its results, and return the report."""
        quantizer = Quantizer(target, self._quantize) if self._quantize else None
        settings = resolve_options(target.name, target.options, options)

        def import_(compilation: Compilation) -> None:
            compilation.module, compilation.examples = load(), self._calls[0]

        compilation, pipeline = prepare(target, import_, quantizer, options=settings)
        serializer = plugins.find_serializer(target.in_format(settings.get("format")))
        # A serializer's own passes may leave the graph in any state.
        for name in {each.name for each in pipeline} - {each.name for each in serializer.passes()}:
            pipeline.insert_after(name, Pass("interpret", functools.partial(self._interpret, name)))
        seconds = pipeline.run(compilation, check=True)
        report = build_report(compilation, seconds, quantizer.summary if quantizer else None)
        loader = Loader(compilation)
        self._compare(self._results(loader.session("forward")), "the file")
        return report

    def _interpret(self, after: str, compilation: Compilation) -> None:
        # A target may have passes ahead of the import.
        if not (method := compilation.module.methods.get("forward")):
            return
        session = FunctionSession(Signature.of(method), functools.partial(_call, method.graph))
        results = self._results(ConvertingSession(session, method.inputs, method.outputs))
        if after == "quantize" and self._scheme:
            self._simulated = results
        else:
            self._compare(results, f"the graph after the pass `{after}`")

    def _results(self, session: Session) -> list[torch.Tensor]:
        results = []
        for call in self._calls:
            inputs = [x.clone() for x in call]
            results += [*session.run(inputs), *inputs]
        return results

    def _compare(self, results: Sequence[torch.Tensor], source: str) -> None:
        try:
            if self._scheme and self._simulated:
                for each in zip(results, self._simulated, self._expected, strict=True):
                    _assert_as_simulated(*each, SCHEME_TOLERANCES[self._scheme])
            else:
                for actual, expected in zip(results, self._expected, strict=True):
                    assert_close(_ignoring_cancellation(actual, expected), expected)
        except AssertionError as error:
            raise AssertionError(f"In {source}, {error}") from None


def check_random_graph(
    seed: int,
    target: str,
    scheme: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    family: str = "views",
) -> None:
    """Check a `random_model` after each pass and as a file. A refusal raises `UnsupportedError`."""
    exported, calls, expected = _random_case(seed, family)
    PassByPassCheck(calls, expected, scheme).run(
        lambda: import_program(exported), plugins.find_target(target), options or {}
    )


def check_random_control_flow(
    seed: int, target: str, scheme: str | None = None, options: Mapping[str, Any] | None = None
) -> Report:
    """Check random nested branches and loops after each pass and as a file, and return the report.

    The right results are the interpreter's, before any pass. A refusal raises `UnsupportedError`.
    """
    case = RandomControlFlow(seed)
    graph, calls = case.module().methods["forward"].graph, case.calls
    state: dict[State, torch.Tensor] = {}
    expected = [y for call in calls for y in (*run_graph(graph, call, state), *call)]
    check = PassByPassCheck(calls, expected, scheme)
    return check.run(case.module, plugins.find_target(target), options or {})


@functools.lru_cache(maxsize=_GRAPHS_TO_KEEP)
def _random_case(seed: int, family: str) -> tuple[ExportedProgram, Calls, list[torch.Tensor]]:
    """Export a random model and run it in PyTorch. Exporting is slow, so targets share this."""
    model, inputs = random_model(seed, _GRAPH_STEPS[seed % len(_GRAPH_STEPS)], family=family)
    calls, reference, expected = [inputs] * _CALLS_FOR_STATE, copy.deepcopy(model), []
    for call in calls:
        written = [x.clone() for x in call]
        expected += [y.clone() for y in (*reference(*written), *written)]
    return torch.export.export(model, inputs), calls, expected


def _ignoring_cancellation(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Replace elements within a tiny absolute error by the expected ones.

    Where numbers near 1 cancel, only rounding error is left, and a relative error is meaningless.
    """
    if actual.shape != expected.shape or not actual.dtype == expected.dtype == torch.float32:
        return actual
    return torch.where((actual - expected).abs() < _CANCELLATION_ERROR, expected, actual)


def _assert_as_simulated(
    actual: torch.Tensor, simulated: torch.Tensor, exact: torch.Tensor, tolerance: float
) -> None:
    if actual.is_floating_point():
        noise = relative_error(simulated, exact)
        assert_close(_ignoring_cancellation(actual, simulated), simulated, tolerance + noise)
    else:
        assert_close(actual, torch.where(actual == exact, exact, simulated))


def _call(graph: Graph, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Interpret a graph on its inputs and state, and return its outputs and updated values."""
    count = len(graph.inputs)
    inputs = [x.clone() for x in operands[:count]]
    state = dict(zip(graph.states.values(), operands[count:], strict=True))
    outputs = run_graph(graph, inputs, state)
    final = dict(zip((*graph.inputs, *graph.states), (*inputs, *state.values()), strict=True))
    return [*outputs, *(final[target] for target in graph.updates)]
