"""Judges a quantized model against its float graph, in the IR's interpreter."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Method, Node, State, Value, ops, run_graph
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.quantize.calibration.masks import MASK_FLOOR
from lowerdeck.quantize.quality.layer_noise import Simulation
from lowerdeck.quantize.quality.verdict import Verdict, judge, judge_stream
from lowerdeck.quantize.selection import is_float32
from lowerdeck.quantize.self_check.examples import Call

_FEWEST_INTEGERS = 16
"""Fewer indices than this cannot tell a near tie from a broken model."""
_WORSE_THAN_BATCHES = 3
"""An example fails by itself only if its error is this many times that of the batches. One call
may have so few numbers that they lie near zero, or near each other, by chance.
"""

_Results = dict[tuple[str, int], list[Tensor]]
"""For each method and position of an output, its tensor in each call."""


@dataclass(frozen=True)
class Trial:
    """A model that is compiled as far as its quantized graphs."""

    methods: Mapping[str, Method]
    simulations: Mapping[str, Simulation]
    examples: Mapping[str, Sequence[object]]
    """The flat example inputs of each method that has some."""
    late_growth: float
    """The greatest factor by which the last calibration batches widened a value's extremes."""


@dataclass(frozen=True)
class Finding:
    """The verdict on the worst output of a quantized model."""

    verdict: Verdict
    method: str = ""
    output: str = ""
    is_on_example: bool = False

    @property
    def error(self) -> float:
        return self.verdict.error

    @property
    def badness(self) -> tuple[bool, float]:
        return not self.verdict.ok, self.error

    def __str__(self) -> str:
        output = self.output if self.method == "forward" else f"{self.method}.{self.output}"
        inputs = "the example" if self.is_on_example else "calibration data"
        reason = self.verdict.reason or f"it is off by {self.error:.0%} of its variation"
        return f"`{output}` on {inputs}: {reason}"


class Check:
    """Some calls of a model, with the float results against which each trial is judged.

    The `batches` of all methods run as one stream from the initial state, and so do the `examples`.
    """

    def __init__(
        self, trial: Trial, batches: Mapping[str, Sequence[Call]], examples: Mapping[str, Call]
    ) -> None:
        self.batches, self.examples = batches, examples
        self.peaks: dict[Value, float] = {}
        """The greatest magnitude of each operand of a concatenation in the float graph."""
        graphs = {name: simulation.graph for name, simulation in trial.simulations.items()}
        self._joined = {
            x
            for graph in graphs.values()
            for node in graph
            if node.op is ops.concat
            for x in filter(is_float32, node.inputs)
        }
        self._example_calls = {name: [call] for name, call in examples.items()}
        self._exact = _run(graphs, batches, self._observe if self._joined else None)
        self._exact_on_examples = _run(graphs, self._example_calls)

    @property
    def calls(self) -> int:
        """The number of calls that are judged."""
        return sum(map(len, self.batches.values())) + len(self.examples)

    def worst(self, trial: Trial) -> Finding | None:
        """Return the finding for a trial's worst output, or None if no output can be judged."""
        graphs = {name: method.graph for name, method in trial.methods.items()}
        results, findings = _run(graphs, self.batches), []
        for key in filter(self._exact.__contains__, results):
            findings.append(_finding(trial, key, results[key], self._exact[key], False))
        for key, ours in _run(graphs, self._example_calls).items():
            theirs = self._exact_on_examples.get(key)
            usual = _distance(results.get(key, []), self._exact.get(key, []))
            if theirs and _distance(ours, theirs) >= _WORSE_THAN_BATCHES * usual:
                findings.append(_finding(trial, key, ours, theirs, True))
        return max(filter(None, findings), key=lambda each: each.badness, default=None)

    def _observe(self, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if value in self._joined and tensor.numel():
                data = tensor.where(tensor > MASK_FLOOR, 0).nan_to_num(posinf=0.0)
                self.peaks[value] = max(self.peaks.get(value, 0.0), float(data.abs().max()))


def _finding(
    trial: Trial,
    key: tuple[str, int],
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    is_on_example: bool,
) -> Finding | None:
    name, position = key
    port = [port for port in trial.methods[name].outputs if port.type][position]
    if len(actual) != len(expected):
        return None
    if not expected[0].is_floating_point():
        if sum(y.numel() for y in expected) < _FEWEST_INTEGERS:
            return None
    else:
        # No integer represents NaN, an infinity or a mask, so only the other elements are judged.
        counts = [y.isfinite() & (y > MASK_FLOOR) for y in expected]
        actual, expected = (
            [y.where(count, 0) for y, count in zip(side, counts, strict=False)]
            for side in (actual, expected)
        )
    if port.channels_last:
        actual, expected = ([y.movedim(-1, 1) for y in side] for side in (actual, expected))
    has_state = bool(trial.methods[name].graph.states)
    return Finding(
        (judge_stream if has_state else judge)(actual, expected), name, port.name, is_on_example
    )


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the root mean square of the finite differences, as a share of the expected size."""
    pairs = [(x.real.float(), y.real.float()) for x, y in zip(actual, expected, strict=False)]
    error = sum(float((x - y).nan_to_num(0.0, 0.0, 0.0).norm()) ** 2 for x, y in pairs)
    size = sum(float(y.nan_to_num(0.0, 0.0, 0.0).norm()) ** 2 for _, y in pairs)
    return math.sqrt(error / (size or 1.0))


def _run(
    graphs: Mapping[str, Graph],
    calls: Mapping[str, Sequence[Call]],
    observe: Callable[[Sequence[Value], Sequence[Tensor]], None] | None = None,
) -> _Results:
    """Run each method on its calls in turn, and return the real numbers of the outputs."""

    def see(node: Node, tensors: list[Tensor]) -> None:
        assert observe
        observe(node.outputs, tensors)

    state: dict[State, Tensor] = {}
    results: _Results = {}
    for name, graph in graphs.items():
        for call in calls.get(name, ()):
            inputs = [to_stored(x.type, t.clone()) for x, t in zip(graph.inputs, call, strict=True)]
            if observe:
                observe(graph.inputs, inputs)
            try:
                outputs = run_graph(graph, inputs, state, see if observe else None)
            except (LowerdeckError, IndexError, RuntimeError):
                # An example need not meet the model's assertions, and a plugin's operator need
                # not run on this host. Neither is a fault of quantization.
                break
            for position, (y, stored) in enumerate(zip(graph.outputs, outputs, strict=True)):
                results.setdefault((name, position), []).append(to_real(y.type, stored))
    return results
