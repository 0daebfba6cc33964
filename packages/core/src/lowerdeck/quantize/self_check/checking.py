"""Judges a quantized model against its float graph, in the IR's interpreter."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lowerdeck.ir import Node, Trait, Value, ops
from lowerdeck.quantize.calibration.held_out import Limits
from lowerdeck.quantize.calibration.histogram import HUGE
from lowerdeck.quantize.quality.allowances import masked_elements
from lowerdeck.quantize.quality.measures import FEWEST_SAMPLES, Verdict
from lowerdeck.quantize.quality.replay import Call, Results, head, replay, with_shared_rows
from lowerdeck.quantize.quality.selected_rows import RowCount
from lowerdeck.quantize.quality.verdict import judge, judge_stream
from lowerdeck.quantize.selection import is_float32, is_layer
from lowerdeck.quantize.self_check.examples import is_in_other_units
from lowerdeck.quantize.trials import Trial

_FEWEST_INTEGERS = 16
"""Fewer indices than this cannot tell a near tie from a broken model."""
GOOD_ENOUGH = 0.08
"""An output with at most this error, relative to its variation, is not worth mending."""
_STANDS_OUT = 3
"""An error has a cause of its own if it is this many times what else would explain it."""


@dataclass(frozen=True)
class Finding:
    """The verdict on the worst output of a quantized model."""

    verdict: Verdict
    method: str
    output: str
    is_on_example: bool
    is_poor: bool
    """Whether the output is worth mending even if it works, since its error has a plain cause.

    That is an example which calibration does not cover, or an offset or a larger part that takes up
    the output's range. The noise that all layers add together is the price of quantization.
    """

    @property
    def error(self) -> float:
        return self.verdict.error

    def __str__(self) -> str:
        output = self.output if self.method == "forward" else f"{self.method}.{self.output}"
        inputs = "the example" if self.is_on_example else "calibration data"
        reason = self.verdict.reason or f"it is off by {self.error:.0%} of its variation"
        return f"`{output}` on {inputs}: {reason}"


@dataclass(frozen=True)
class _Output:
    """What both graphs gave for one output, as a tensor for each call."""

    method: str
    name: str
    actual: Sequence[Tensor]
    expected: Sequence[Tensor]
    rows: RowCount
    """The selected rows that only one graph gave, which are left out of those tensors."""

    def finding(self, trial: Trial, is_on_example: bool) -> Finding:
        simulation = trial.simulations[self.method]
        rule = judge_stream if simulation.graph.states else judge
        is_score = self.name in simulation.scores
        verdict = rule(self.actual, self.expected, is_score)
        if problem := self.rows.problem:
            verdict = Verdict(max(verdict.error, self.rows.unmatched_share), False, problem)
        is_poor = verdict.error > GOOD_ENOUGH and self.expected[0].is_floating_point()
        if is_poor and not is_on_example:
            error, size = self.error_and_size()
            is_poor = not is_score and verdict.error * size > _STANDS_OUT * error
        return Finding(verdict, self.method, self.name, is_on_example, is_poor)

    def error_and_size(self) -> tuple[float, float]:
        """Return the root mean square of the differences, and that of the expected numbers."""
        pairs = zip(self.actual, self.expected, strict=True)
        floats = [(x.real.float(), y.real.float()) for x, y in pairs if x.shape == y.shape]
        root = math.sqrt(sum(y.numel() for _, y in floats)) or 1.0
        error = math.hypot(*(float((x - y).norm()) for x, y in floats))
        return error / root, math.hypot(*(float(y.norm()) for _, y in floats)) / root

    def is_worse_than(self, usual: "_Output") -> bool:
        """Return whether this one call has a far larger error than the usual calls have."""
        (error, size), (usual_error, usual_size) = self.error_and_size(), usual.error_and_size()
        # A few numbers may lie near zero by chance, and then their size says nothing.
        has_own_size = self.expected[0].numel() >= FEWEST_SAMPLES
        is_worse_for_size = error * usual_size >= _STANDS_OUT * usual_error * size
        return error >= _STANDS_OUT * usual_error or (has_own_size and is_worse_for_size)


class Check:
    """Some calls of a model, with the float results against which each trial is judged.

    The `batches` of all methods run as one stream from the initial state, and so do the `examples`.
    """

    def __init__(
        self, first: Trial, batches: Mapping[str, Sequence[Call]], examples: Mapping[str, Call]
    ) -> None:
        self.batches, self.examples = batches, examples
        self.peaks: dict[Value, float] = {}
        """The greatest magnitude of each operand of a concatenation in the float graph."""
        graphs = first.float_graphs
        nodes = (node for graph in graphs.values() for node in graph.all_nodes())
        concats = (node for node in nodes if node.op is ops.concat)
        self._joined = {x for node in concats for x in filter(is_float32, node.inputs)}
        self._unlike = {
            name
            for name, call in examples.items()
            if is_in_other_units(call, batches.get(name, ()))
        }
        self._example_calls = {name: [call] for name, call in examples.items()}
        self.exact = replay(graphs, batches, self._note_peak)
        """The float graphs' results on the batches."""
        self.latest = Results()
        """The results on the batches of the trial that was judged last."""
        self._exact_on_examples = replay(graphs, self._example_calls)

    @property
    def calls(self) -> int:
        """The number of calls that are judged."""
        return sum(map(len, self.batches.values())) + len(self.examples)

    def worst(self, trial: Trial, holds_out: bool = False) -> Finding | None:
        """Return the finding for a trial's worst output, or None if no output can be judged.

        With `holds_out`, the batches meet the ranges that calibration had before its last ones.
        """
        graphs, limits = trial.quantized_graphs, trial.quantizer.held_out_limits()
        saturate = functools.partial(_saturate, limits) if holds_out and limits else None
        self.latest = replay(graphs, self.batches, saturate)
        on_batches = {(x.method, x.name): x for x in _paired(trial, self.latest, self.exact)}
        findings = [output.finding(trial, False) for output in on_batches.values()]
        for output in _paired(trial, replay(graphs, self._example_calls), self._exact_on_examples):
            usual = on_batches.get((output.method, output.name))
            if not usual or output.method in self._unlike or output.is_worse_than(usual):
                findings.append(output.finding(trial, True))
        return max(findings, key=lambda x: (not x.verdict.ok, x.is_poor, x.error), default=None)

    def _note_peak(self, value: Value, tensor: Tensor) -> None:
        if value in self._joined and tensor.numel():
            is_mask = masked_elements(tensor)
            data = (tensor if is_mask is None else tensor.where(~is_mask, 0)).nan_to_num(0, 0, 0)
            self.peaks[value] = max(self.peaks.get(value, 0.0), float(data.abs().max()))


def _saturate(limits: Limits, value: Value, stored: Tensor) -> None:
    """Clamp a value's stored integers, in place, to the limits of its quantization."""
    if value.quant and stored.numel() and (ends := limits.get(value.quant)):
        least, most = stored.aminmax()
        # A view of a tensor that was clamped before is within the limits, and may be unwritable.
        if least < ends[0] or most > ends[1]:
            stored.clamp_(*ends)


def _paired(trial: Trial, ours: Results, theirs: Results) -> Iterator[_Output]:
    """Yield each output that can be judged, with the results of both graphs."""
    found, exact, counts = with_shared_rows(trial.float_graphs, ours.outputs, theirs.outputs)
    for key, actual in found.items():
        (method, position), expected = key, exact.get(key, [])
        rows = counts.get(key, RowCount())
        port = [port for port in trial.simulations[method].outputs if port.type][position]
        if len(actual) != len(expected):
            continue
        if expected[0].is_floating_point():
            sides = zip(*map(_representable, actual, expected), strict=True)
            actual, expected = (
                [y.movedim(-1, 1) if port.channels_last else y for y in side] for side in sides
            )
        elif sum(y.numel() for y in expected) < _FEWEST_INTEGERS and not rows.problem:
            # The logits behind a few indices show what those cannot.
            actual, expected = ours.logits.get(key, []), theirs.logits.get(key, [])
            are_alike = [y.shape for y in actual] == [y.shape for y in expected]
            if not actual or not are_alike or _clips_logits(trial, key):
                continue
        yield _Output(method, port.name, actual, expected, rows)


def _clips_logits(trial: Trial, key: tuple[str, int]) -> bool:
    """Return whether the last layer before an output leaves out the numbers that a ReLU drops."""
    simulation = trial.simulations[key[0]]
    nodes = head(simulation.graph.outputs[key[1]])
    sources = (
        x.producer for node in nodes if not is_layer(node) and not _moves(node) for x in node.inputs
    )
    recipes = (simulation.recipes.get(node) for node in sources if node)
    return any(recipe.is_measured_at_user for recipe in recipes if recipe)


def _moves(node: Node) -> bool:
    return Trait.MOVEMENT in node.op.traits


def _representable(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Zero both sides where the float result is NaN or infinite, which no integer represents."""
    if actual.shape != expected.shape or abs(expected.sum()) < HUGE:
        return actual, expected
    counts = expected.abs() < HUGE
    return actual.where(counts, 0), expected.where(counts, 0)
