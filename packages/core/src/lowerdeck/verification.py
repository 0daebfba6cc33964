"""Compares a compiled program's results with PyTorch's."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lowerdeck.backend import Session
from lowerdeck.frontend import Reference
from lowerdeck.ir import Port

TOLERANCE = 1e-4
"""The relative L2 error that float32 results stay within."""

# Narrow floats round every intermediate result, in PyTorch too.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def relative_error(actual: Any, expected: Any) -> float:
    """Relative L2 error. Shapes, types, NaNs and infinities must agree, or it is infinite."""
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
    name: str
    error: float
    """Relative L2 error, the worst over all calls."""
    tolerance: float
    ok: bool


@dataclass(frozen=True)
class Verification:
    """The result of `Program.verify`."""

    outputs: Sequence[OutputCheck]
    calls: int

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        outputs = [
            asdict(each) | {"error": each.error if math.isfinite(each.error) else None}
            for each in self.outputs
        ]
        return {"ok": self.ok, "calls": self.calls, "outputs": outputs}

    def __str__(self) -> str:
        verdict = "Matches PyTorch" if self.ok else "DOES NOT match PyTorch"
        lines = [verdict + (f" over {self.calls} calls:" if self.calls > 1 else ":")]
        for each in self.outputs:
            found = (
                f"relative error {each.error:.1e}"
                if math.isfinite(each.error)
                else "differs in shape, type, NaNs or infinities"
            )
            limit = f"limit {each.tolerance:.0e}" if each.tolerance else "must be exact"
            lines.append(f"  {each.name}: {found} ({limit}){'' if each.ok else '  FAILED'}")
        return "\n".join(lines)


def compare_runs(
    session: Session,
    reference: Reference,
    inputs: Sequence[Any],
    input_ports: Sequence[Port],
    output_ports: Sequence[Port],
    calls: int,
) -> Verification:
    """Compare the outputs, and any input that either side writes."""
    checks: dict[str, OutputCheck] = {}
    for _ in range(calls):
        ours, theirs = (
            [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            for _ in range(2)
        )
        results = list(zip(output_ports, session.run(ours), reference.run(theirs), strict=True))
        results += [
            (port, actual, expected)
            for port, given, actual, expected in zip(input_ports, inputs, ours, theirs, strict=True)
            if relative_error(actual, given) or relative_error(expected, given)
        ]
        for port, actual, expected in results:
            check = _check(port, actual, expected)
            checks[port.name] = max(
                checks.get(port.name, check), check, key=lambda each: (not each.ok, each.error)
            )
    return Verification(list(checks.values()), calls)


def _check(port: Port, actual: Any, expected: Any) -> OutputCheck:
    error = relative_error(actual, expected)
    if port.type and port.type.dtype.is_floating_point:
        tolerance = _TOLERANCES.get(port.type.dtype, TOLERANCE)
        return OutputCheck(port.name, error, tolerance, error <= tolerance)
    is_equal = error == 0 and (port.type is None or torch.equal(actual, expected))
    return OutputCheck(port.name, error, 0.0, is_equal)
