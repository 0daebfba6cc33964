"""Compares a compiled program's results with PyTorch's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from tabulate import tabulate

from lowerdeck.backend import Session
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.reference import Reference
from lowerdeck.ir import Port
from lowerdeck.quantize import LayerNoise, Summary, decibels

TOLERANCE = 1e-4
"""The largest relative L2 error that a float32 result may have."""

# 16-bit floats round every intermediate result, in PyTorch too.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
# This is about 10 dB. With more noise any model is broken; whether less is acceptable depends on
# the task.
_INTEGER_TOLERANCE = 0.3
_LISTED_LAYERS = 20


def noise_limit(quantization: Summary | None) -> float:
    """Return the relative error that quantization is allowed to cause."""
    if quantization is None:
        return 0.0
    is_float = set(quantization.operators) <= {"float", "fp16"} and quantization.scheme == "fp16"
    return _TOLERANCES[torch.float16] if is_float else _INTEGER_TOLERANCE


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
    """The worst relative L2 error over all calls.

    For an integer or boolean output of a quantized model, it is the share of elements that differ.
    """
    tolerance: float
    ok: bool
    snr_db: float | None = None
    """The signal-to-noise ratio in decibels, for a floating-point output."""


@dataclass(frozen=True)
class Verification:
    """The result of `Program.verify`."""

    outputs: Sequence[OutputCheck]
    calls: int
    layers: Sequence[LayerNoise] = ()
    """With `per_layer=True`, the layers that add quantization noise, worst first."""

    @property
    def ok(self) -> bool:
        """Whether every output is within its tolerance."""
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data for JSON. An infinite error becomes None."""
        outputs, layers = (list(map(_for_json, rows)) for rows in (self.outputs, self.layers))
        return {"ok": self.ok, "calls": self.calls, "outputs": outputs, "layers": layers}

    def __str__(self) -> str:
        verdict = "Matches PyTorch" if self.ok else "DOES NOT match PyTorch"
        lines = [verdict + (f" over {self.calls} calls:" if self.calls > 1 else ":")]
        for each in self.outputs:
            found = (
                f"relative error {each.error:.1e}"
                if math.isfinite(each.error)
                else "differs in shape, type, NaNs or infinities"
            )
            if each.snr_db is not None and math.isfinite(each.snr_db):
                found = f"signal to noise {each.snr_db:.1f} dB, {found}"
            limit = f"limit {each.tolerance:.0e}" if each.tolerance else "must be exact"
            lines.append(f"  {each.name}: {found} ({limit}){'' if each.ok else '  FAILED'}")
        return "\n".join([*lines, *self._layer_table()])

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


def _for_json(row: OutputCheck | LayerNoise) -> dict[str, Any]:
    return {
        name: None if isinstance(item, float) and not math.isfinite(item) else item
        for name, item in asdict(row).items()
    }


def compare_runs(
    session: Session,
    reference: Reference,
    inputs: Sequence[Any],
    input_ports: Sequence[Port],
    output_ports: Sequence[Port],
    calls: int,
    noise: float = 0.0,
    repeats: int = 1,
) -> Verification:
    """Compare the outputs, and any input that either side writes, over several calls.

    Each of the session's `calls` is compared with `repeats` calls of the reference. `noise` is the
    relative error that quantization may cause.
    """

    def fresh_inputs() -> list[Any]:
        return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]

    checks: dict[str, OutputCheck] = {}
    for call in range(calls * repeats):
        if call % repeats == 0:
            ours = fresh_inputs()
            outputs = session.run(ours)
        theirs = fresh_inputs()
        results = list(zip(output_ports, outputs, _run(reference, theirs, outputs), strict=True))
        results += [
            (port, actual, expected)
            for port, given, actual, expected in zip(input_ports, inputs, ours, theirs, strict=True)
            if relative_error(actual, given) or relative_error(expected, given)
        ]
        for port, actual, expected in results:
            check = _check(port, actual, expected, noise)
            checks[port.name] = max(
                checks.get(port.name, check), check, key=lambda each: (not each.ok, each.error)
            )
    return Verification(list(checks.values()), calls)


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


def _check(port: Port, actual: Any, expected: Any, noise: float) -> OutputCheck:
    error = relative_error(actual, expected)
    if port.type and port.type.dtype.is_floating_point:
        tolerance = max(_TOLERANCES.get(port.type.dtype, TOLERANCE), noise)
        return OutputCheck(port.name, error, tolerance, error <= tolerance, decibels(error))
    if noise and port.type and 0 < error < math.inf:
        # Rounding may decide a near tie the other way, and then an index can differ by any amount.
        share = float((actual != expected).double().mean())
        return OutputCheck(port.name, share, noise, share <= noise)
    is_equal = error == 0 and (port.type is None or torch.equal(actual, expected))
    return OutputCheck(port.name, error, 0.0, is_equal)
