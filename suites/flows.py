"""Compiles a case with Lowerdeck or with ExecuTorch, runs the file, and judges the results."""

import copy
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.flows import EXECUTORCH
from lowerdeck import plugins, pte
from lowerdeck.errors import InvalidGraphError
from lowerdeck.verification import TOLERANCE, relative_error
from suites.case import Case, Inputs, cloned
from suites.outcomes import Outcome, Result

PEER = "executorch"
"""The name of ExecuTorch's flow for XNNPACK. Lowerdeck's are `target` or `target:scheme`."""

NOISE_TOLERANCE = 0.1
"""A quantized flow's limit on the relative error of floats, or the share of wrong integers."""

_NARROW_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_JITTERED_CALLS = 8
# Copies and shape arithmetic, which Lowerdeck's report does not count as fallbacks either.
_BOOKKEEPING = ("executorch_prim::", "sym_size", "::copy", "alias_copy", "view_copy", "clone")

Run = Callable[..., Any]


def judge(case: Case, flows: Sequence[str]) -> Iterator[Result]:
    """Yield a result for each flow. Quantized flows leave out a case too sensitive for 8 bits."""
    for flow in flows:
        if ":" not in flow or _tolerates_rounding(case):
            yield Result(case.name, flow, *_outcome(case, flow))


def _outcome(case: Case, flow: str) -> tuple[Outcome, str]:
    if isinstance(case.exported, Exception):
        return Outcome.REFUSED, f"torch.export fails. {case.exported}"
    target, _, scheme = flow.partition(":")
    try:
        if flow == PEER:
            run, fallbacks = _with_executorch(case.exported)
        else:
            run, fallbacks = _with_lowerdeck(case.exported, target, scheme, case.calls)
    except Exception as error:
        is_ours = isinstance(error, ld.LowerdeckError) and not isinstance(error, InvalidGraphError)
        # The peer has no error type of its own for what it cannot take.
        if is_ours or flow == PEER:
            return Outcome.REFUSED, str(error)
        return Outcome.CRASHED, traceback.format_exc(-3)
    try:
        actual = pytree.tree_leaves([run(*cloned(inputs)) for inputs in case.calls])
    except Exception as error:
        return Outcome.CRASHED, str(error)
    if problem := _mismatch(actual, case.in_pytorch(case.calls), NOISE_TOLERANCE if scheme else 0):
        return Outcome.WRONG, problem
    return Outcome.FALLBACKS if fallbacks else Outcome.WHOLE, ", ".join(sorted(fallbacks))


def _with_lowerdeck(
    exported: ExportedProgram, target: str, scheme: str, calls: list[Inputs]
) -> tuple[Run, set[str]]:
    quantize = ld.Quantize(scheme, calls, ranges="minmax") if scheme else None
    program = ld.compile(exported, target=target, quantize=quantize)
    return program.run, {entry.op for entry in program.report.fallbacks}


def _with_executorch(exported: ExportedProgram) -> tuple[Run, set[str]]:
    folder = tempfile.TemporaryDirectory(prefix="lowerdeck-suite-")
    EXECUTORCH.write(copy.deepcopy(exported), Path(folder.name, "model.pte"))
    (method,) = pte.read_program(Path(folder.name, "model.pte"))["methods"]
    kernels = {each["name"] for each in method["operators"]}

    def run(*inputs: Any) -> list[Any]:
        session = plugins.find_runner(plugins.find_target("xnnpack")).open(
            Path(folder.name, "model.pte")
        )
        # ExecuTorch's file returns its mutated inputs ahead of the model's own results.
        count = len(exported.graph_signature.user_outputs)
        return session.run(pytree.tree_leaves(inputs))[-count:]

    return run, {name for name in kernels if not any(part in name for part in _BOOKKEEPING)}


def _mismatch(actual: Sequence[Any], expected: Sequence[Any], noise: float) -> str | None:
    if len(actual) != len(expected):
        return f"{len(actual)} results in place of {len(expected)}"
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error, limit = relative_error(ours, theirs), noise
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point():
            limit = max(noise, _NARROW_TOLERANCES.get(theirs.dtype, TOLERANCE))
        elif 0 < error < math.inf:
            error = float((ours != theirs).double().mean())
        if error > limit:
            return f"result {position} is off by {error:.1e}"
    return None


def _tolerates_rounding(case: Case) -> bool:
    """Return whether a quantized result can be judged on this case.

    All inputs and results must be finite, and 8-bit noise on the inputs must move PyTorch's own
    results by at most half the tolerance. That excludes steep functions and near ties.
    """
    expected = case.in_pytorch(case.calls)
    tensors = [x for x in pytree.tree_leaves((case.calls, expected)) if isinstance(x, torch.Tensor)]
    if not all(x.isfinite().all() for x in tensors):
        return False
    generator = torch.Generator().manual_seed(0)

    def jittered(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255
        return x + (torch.rand(x.shape, generator=generator, dtype=x.dtype) - 0.5) * step

    noisy_results = (
        case.in_pytorch(pytree.tree_map_only(torch.Tensor, jittered, case.calls))
        for _ in range(_JITTERED_CALLS)
    )
    return not any(_mismatch(each, expected, NOISE_TOLERANCE / 2) for each in noisy_results)
