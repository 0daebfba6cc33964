"""Compares a compiled program's results with PyTorch's."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from lowerdeck.backend import Session
from lowerdeck.dataset import Batch, Evaluation, Metric
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.reference import Reference
from lowerdeck.ir import Module, Port
from lowerdeck.quantize import LayerNoise, Summary, decibels
from lowerdeck.quantize.calibration.batches import copied
from lowerdeck.quantize.quality.agreement import Agreement
from lowerdeck.quantize.quality.measures import FEWEST_SAMPLES, LIMIT, Verdict
from lowerdeck.quantize.quality.selected_rows import RowCount, SharedRows, match_rows
from lowerdeck.quantize.quality.verdict import judge, judge_beside_usual, judge_stream

__all__ = ["TOLERANCE", "relative_error"]

TOLERANCE = 1e-4
"""The largest relative L2 error that a float32 result may have."""

# 16-bit floats round every intermediate result, in PyTorch too.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_LISTED_LAYERS = 20
_HELD_ELEMENTS = 1 << 22
"""Over a data set, an output is judged whenever this many of its elements have been collected."""


def noise_limit(quantization: Summary | None) -> float:
    """Return the relative error that quantization is allowed to cause."""
    if quantization is None:
        return 0.0
    is_float = set(quantization.operators) <= {"float", "fp16"} and quantization.scheme == "fp16"
    return _TOLERANCES[torch.float16] if is_float else LIMIT


def rounding_limit(module: Module) -> float:
    """Return the error of PyTorch's own 16-bit arithmetic, if a result of another type has it."""
    ports = (port.real for method in module.methods.values() for port in method.outputs)
    has_other_types = any(port.type and port.type.dtype not in _TOLERANCES for port in ports)
    return _TOLERANCES[module.widened_from] if module.widened_from and has_other_types else 0.0


def relative_error(actual: Any, expected: Any) -> float:
    """Return the relative L2 error, or infinity if shapes, types, NaNs or infinities differ."""
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    actual, expected = actual.double(), expected.double()
    finite = expected.isfinite()
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not torch.where(finite, actual.isfinite(), is_same).all():
        return math.inf
    difference, scale = (actual - expected)[finite].norm().item(), expected[finite].norm().item()
    return float(difference / scale if scale else difference)


@dataclass(frozen=True)
class OutputCheck:
    """The result of comparing one output, or one input that the model writes, with PyTorch's."""

    name: str
    error: float
    """The worst relative L2 error of a call, or on a data set, that of all calls together.

    For an integer or boolean output of a quantized model, it is the share of elements that differ.
    """
    tolerance: float
    ok: bool
    snr_db: float | None = None
    """The signal-to-noise ratio in decibels, for a floating-point output."""
    variation_error: float | None = None
    """For a quantized float output, its worst part's error, relative to the part's variation."""
    reason: str = ""
    """What is wrong with an output that fails, where its error does not say."""
    top1_agreement: float | None = None
    """On a data set, the share of rows whose top class is PyTorch's, or of integers that are."""
    cosine: float | None = None
    """On a data set, the mean cosine similarity of a row with PyTorch's."""
    kl_divergence: float | None = None
    """On a data set, the mean KL divergence of a row's probabilities from PyTorch's, in nats."""
    unmatched_rows: int = 0
    """How many rows only the quantized model or only PyTorch selected. Those are not compared."""

    def __str__(self) -> str:
        if not math.isfinite(self.error):
            found = ["differs in shape, type, NaNs or infinities"]
        else:
            found = [f"relative error {self.error:.1e}"]
            if self.snr_db is not None and math.isfinite(self.snr_db):
                found.insert(0, f"signal to noise {self.snr_db:.1f} dB")
            if self.variation_error is not None:
                found.append(f"{self.variation_error:.1e} of its variation")
        if self.unmatched_rows:
            found.append(f"rows that only one side selects: {self.unmatched_rows}")
        limit = f"limit {self.tolerance:.0e}" if self.tolerance else "must be exact"
        failure = "" if self.ok else "  FAILED" + (self.reason and f": {self.reason}")
        measures = [
            text.format(value)
            for text, value in (
                ("top-1 agreement {:.1%}", self.top1_agreement),
                ("cosine {:.4f}", self.cosine),
                ("KL divergence {:.2g}", self.kl_divergence),
            )
            if value is not None
        ]
        line = f"{self.name}: {', '.join(found)} ({limit}){failure}"
        return f"{line}\n    {', '.join(measures)}" if measures else line


@dataclass(frozen=True)
class Verification:
    """The result of `Program.verify`."""

    outputs: Sequence[OutputCheck]
    calls: int
    layers: Sequence[LayerNoise] = ()
    """With `per_layer=True`, the layers that add quantization noise, worst first."""
    metrics: Sequence[Metric] = ()
    """On a data set with labels or a metric, the task's measures for PyTorch and for the file."""
    is_against_float32: bool = False
    """Whether PyTorch computed a 16-bit model in float32, since its own rounding was too large."""

    @property
    def ok(self) -> bool:
        """Whether every output passes."""
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data for JSON. An infinite error becomes None."""
        tables: dict[str, Sequence[OutputCheck | LayerNoise | Metric]]
        tables = {"outputs": self.outputs, "layers": self.layers, "metrics": self.metrics}
        rows = {name: list(map(_for_json, table)) for name, table in tables.items()}
        return {"ok": self.ok, "calls": self.calls, **rows}

    def __str__(self) -> str:
        verdict = "Matches PyTorch" if self.ok else "DOES NOT match PyTorch"
        verdict += " in float32" if self.is_against_float32 else ""
        lines = [verdict + (f" over {self.calls} calls:" if self.calls > 1 else ":")]
        lines += [f"  {each}" for each in self.outputs]
        return "\n".join([*lines, *self._metric_table(), *self._layer_table()])

    def _metric_table(self) -> list[str]:
        rows = [(each.name, each.pytorch, each.compiled) for each in self.metrics]
        table = tabulate(rows, ["", "PyTorch", "compiled"], tablefmt="plain", floatfmt=".4g")
        return [f"  {line}" for line in table.splitlines()] if rows else []

    def _layer_table(self) -> list[str]:
        if not self.layers:
            return []
        rows = [
            (each.snr_db, each.cumulative_snr_db, each.op, each.module, each.source, each.code)
            for each in self.layers[:_LISTED_LAYERS]
        ]
        headers = ["own dB", "total dB", "operator", "module", "source", ""]
        table = tabulate(rows, headers, tablefmt="plain", floatfmt=".1f", disable_numparse=[3])
        heading = f"Signal to noise by layer, the worst {len(rows)} of {len(self.layers)}:"
        return [heading, *(f"  {line}" for line in table.splitlines())]


def join_verifications(results: Mapping[str, Verification]) -> Verification:
    """Combine the results of several methods, with each output named `method.output`."""
    outputs = [
        replace(check, name=f"{name}.{check.name}")
        for name, result in results.items()
        for check in result.outputs
    ]
    layers = (layer for result in results.values() for layer in result.layers)
    calls = sum(result.calls for result in results.values())
    return Verification(outputs, calls, sorted(layers, key=lambda layer: layer.snr_db))


def _for_json(row: OutputCheck | LayerNoise | Metric) -> dict[str, Any]:
    return {
        name: None if isinstance(item, float) and not math.isfinite(item) else item
        for name, item in asdict(row).items()
    }


@dataclass(frozen=True)
class Comparison:
    """A session of the emitted file beside PyTorch's reference, both at their initial state."""

    session: Session
    reference: Reference
    input_ports: Sequence[Port]
    output_ports: Sequence[Port]
    noise: float
    """The relative error that quantization may cause."""
    has_state: bool
    scores: Collection[str]
    """The names of the outputs that the model confines to the range from -1 to 1."""
    variations: Mapping[str, float] = field(default_factory=dict)
    """How much each float output varies over the calibration batches, where that is known."""

    def on_one_input(self, inputs: Sequence[Any], calls: int, repeats: int = 1) -> Verification:
        """Compare several calls on the same inputs, each alone, and return each output's worst.

        Each of the session's `calls` is compared with `repeats` calls of the reference.
        """
        checks: dict[str, OutputCheck] = {}
        for _ in range(calls):
            for port, _, _, shared in self._call(inputs, repeats):
                tally = self._tally(port)
                tally.add(*shared)
                check = tally.check()
                checks[port.name] = max(
                    checks.get(port.name, check), check, key=lambda each: (not each.ok, each.error)
                )
        return Verification(list(checks.values()), calls)

    def on_calls(self, calls: Sequence[Sequence[Any]]) -> tuple[Verification, dict[str, float]]:
        """Compare a series of calls as a whole. Also return how much each float output varies."""
        tallies: dict[str, _Tally] = {}
        for inputs in tqdm(calls, "Verifying", leave=False, disable=None, delay=1):
            self._add(tallies, Batch(list(inputs)))
        variations = {name: tally.variation() for name, tally in tallies.items()}
        return Verification([tally.check() for tally in tallies.values()], len(calls)), variations

    def on_dataset(self, evaluation: Evaluation) -> Verification:
        """Compare the calls of a data set as a whole, and measure their agreement and metrics."""
        tallies = {port.name: self._tally(port, Agreement()) for port in self.output_ports}
        for batch in evaluation.batches():
            try:
                results = self._add(tallies, batch)[: len(self.output_ports)]
            except LowerdeckError as error:
                raise LowerdeckError(
                    f"Batch {evaluation.calls} of the data set fails. {error}"
                ) from error
            evaluation.add([ours for ours, _ in results], [theirs for _, theirs in results])
        checks = [tally.check() for tally in tallies.values()]
        return Verification(checks, evaluation.calls, metrics=evaluation.metrics())

    def _tally(self, port: Port, agreement: Agreement | None = None) -> "_Tally":
        rule = judge_stream if self.has_state else judge
        rule = functools.partial(rule, is_score=port.name in self.scores)
        if usual := self.variations.get(port.name):
            rule = functools.partial(judge_beside_usual, rule, usual)
        return _Tally(port, self.noise, rule, agreement)

    def _add(self, tallies: dict[str, "_Tally"], batch: Batch) -> list[tuple[Any, Any]]:
        """Run one call, add its results to their tallies, and return them, the file's first."""
        results = []
        for port, actual, expected, shared in self._call(batch.inputs):
            if not (port.type and port.type.depends_on_data):
                actual, expected = batch.without_filling(actual), batch.without_filling(expected)
                shared = SharedRows(actual, expected)
            results.append((actual, expected))
            if port.name not in tallies:
                tallies[port.name] = self._tally(port)
            tallies[port.name].add(*shared)
        return results

    def _call(
        self, inputs: Sequence[Any], repeats: int = 1
    ) -> Iterator[tuple[Port, Any, Any, SharedRows]]:
        """Yield each output, and each input that either side writes, with both sides' values.

        Last comes what is compared of those: a model that rounds may select a few other rows.
        """
        types = [port.type for port in self.output_ports]
        rounds = self.noise or any(type and type.dtype in _TOLERANCES for type in types)
        ours = copied(list(inputs))
        outputs = self.session.run(ours)
        for _ in range(repeats):
            theirs = copied(list(inputs))
            expected = _run(self.reference, theirs, outputs)
            shared = match_rows(types if rounds else [None] * len(types), outputs, expected)
            yield from zip(self.output_ports, outputs, expected, shared, strict=True)
            for port, given, *written in zip(self.input_ports, inputs, ours, theirs, strict=True):
                if any(relative_error(x, given) for x in written):
                    yield port, written[0], written[1], SharedRows(*written)


def with_calibration(result: Verification, further: Verification) -> Verification:
    """Add to a result what further calls, on calibration batches, show about its outputs."""
    others = {check.name: check for check in further.outputs}

    def joined(check: OutputCheck) -> OutputCheck:
        if not check.ok or not (other := others.get(check.name)) or other.ok:
            return check
        reason = other.reason or f"its relative error is {other.error:.1e}"
        reason += f", over {further.calls} calls on the calibration data"
        return replace(check, ok=False, variation_error=other.variation_error, reason=reason)

    return replace(result, outputs=list(map(joined, result.outputs)))


def _run(reference: Reference, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Return PyTorch's results, and raise unless there are as many as the file's `outputs`."""
    try:
        expected = reference.run(inputs)
    except Exception as error:
        raise LowerdeckError(
            f"The model fails in PyTorch on these inputs ({type(error).__name__}: {error}), so "
            "there is nothing to compare with."
        ) from error
    if len(expected) != len(outputs):
        raise LowerdeckError(
            f"The model returns {len(expected)} results in PyTorch, and the file {len(outputs)}. "
            "Make `forward` return the same structure on every call, whether exported or not."
        )
    return expected


class _Tally:
    """The comparison of one output over one or more calls."""

    def __init__(
        self, port: Port, noise: float, rule: Callable[..., Verdict], agreement: Agreement | None
    ) -> None:
        self._port, self._noise, self._agreement = port, noise, agreement
        self._judge = rule
        self._actual: list[torch.Tensor] = []
        self._expected: list[torch.Tensor] = []
        self._held = self._elements = self._unequal = 0
        self._squared_error = self._squared_size = 0.0
        self._verdict = Verdict(0.0, True)
        self._rows, self._other_shape = RowCount(), ""

    def add(self, actual: Any, expected: Any, rows: RowCount) -> None:
        """Add one call's results, and the count of the selected rows that were left out of them."""
        error = relative_error(actual, expected)
        self._rows += rows
        if error == math.inf:
            self._squared_error = math.inf
            shapes = [list(y.shape) for y in (actual, expected) if isinstance(y, torch.Tensor)]
            if len(shapes) == 2 and shapes[0] != shapes[1]:
                self._other_shape = f"its shape is {shapes[0]}, and PyTorch's is {shapes[1]}"
        elif isinstance(expected, torch.Tensor):
            size = float(expected.detach().double().nan_to_num(0, 0, 0).norm())
            self._squared_error += (error * (size or 1.0)) ** 2
            self._squared_size += size**2
            self._elements += expected.numel()
            self._unequal += int((actual != expected).sum())
            if self._noise or self._agreement:
                self._actual.append(actual.detach().clone())
                self._expected.append(expected.detach())
                self._held += expected.numel()
            if self._held >= _HELD_ELEMENTS:
                self._judge_held()

    def variation(self) -> float:
        """Return the least deviation of an element between calls, for an output of a few floats."""
        held = self._expected
        if len(held) < 2 or not held[0].is_floating_point() or held[0].numel() >= FEWEST_SAMPLES:
            return 0.0
        if not held[0].numel() or any(y.shape != held[0].shape for y in held):
            return 0.0
        return float(torch.stack(held).double().std(0).min().nan_to_num(0))

    def _judge_held(self) -> None:
        if self._noise:
            verdict = self._judge(self._actual, self._expected)
            self._verdict = max(self._verdict, verdict, key=lambda each: (not each.ok, each.error))
        if self._agreement and self._expected:
            self._agreement.add(self._actual, self._expected)
        self._actual, self._expected, self._held = [], [], 0

    def check(self) -> OutputCheck:
        """Return the result of all calls together."""
        self._judge_held()
        check = replace(self._without_agreement(), unmatched_rows=self._rows.unmatched)
        if problem := self._other_shape or self._rows.problem:
            check = replace(check, ok=False, reason=problem)
        if not (agreement := self._agreement):
            return check
        return replace(
            check,
            top1_agreement=agreement.mean("top1_agreement"),
            cosine=agreement.mean("cosine"),
            kl_divergence=agreement.mean("kl_divergence"),
        )

    def _without_agreement(self) -> OutputCheck:
        name, type, noise, verdict = self._port.name, self._port.type, self._noise, self._verdict
        error = math.sqrt(self._squared_error / (self._squared_size or 1.0))
        is_judged = bool(noise) and error < math.inf
        if type and type.dtype.is_floating_point:
            tolerance = max(_TOLERANCES.get(type.dtype, TOLERANCE), noise)
            check = OutputCheck(name, error, tolerance, error <= tolerance, decibels(error))
            if not is_judged:
                return check
            # Half precision has a tighter limit of its own, which holds as well.
            ok = verdict.ok and (check.ok or noise >= LIMIT)
            return replace(check, ok=ok, variation_error=verdict.error, reason=verdict.reason)
        if is_judged and type and error:
            share = self._unequal / self._elements
            ok = verdict.ok and verdict.error <= noise
            return OutputCheck(name, share, noise, ok, reason=verdict.reason)
        return OutputCheck(name, error, 0.0, error == 0 and not self._unequal)
