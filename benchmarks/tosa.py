"""Int8 models on TOSA, compiled by us and by ExecuTorch, on Arm's reference model."""

import contextlib
import copy
import json
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Settings, Table, at_least, at_most, with_progress
from benchmarks.timing import cpu_seconds
from lowerdeck.verification import relative_error
from models import zoo

Batches = Sequence[tuple[Tensor, ...]]

# The reference model takes minutes for each call of these.
_TOO_LARGE = {"llama_50m", "minilm", "whisper_encoder"}
_CALIBRATION_BATCHES = 8
_TEST_BATCHES = 8
_PEER_CPU_SECONDS = 200
_COMPILE_RATIO_TARGET = 10


@dataclass(frozen=True)
class Outcome:
    error: float | None = None
    """Relative L2 error against float, over all outputs of inputs that calibration never saw."""
    seconds: float | None = None
    """Processor time from the exported program to TOSA, calibration included."""
    remark: str = ""


@dataclass(frozen=True)
class _Task:
    model: nn.Module
    exported: ExportedProgram
    calibration: Batches
    tests: Batches

    @staticmethod
    def of(name: str) -> "_Task":
        model, make_inputs = zoo.load(name)
        calibration = [make_inputs() for _ in range(_CALIBRATION_BATCHES)]
        tests = [make_inputs() for _ in range(_TEST_BATCHES)]
        return _Task(model, torch.export.export(model, calibration[0]), calibration, tests)

    def error_of(self, forward: Callable[..., Any]) -> float:
        actual, expected = (
            torch.cat([y.flatten() for x in self.tests for y in pytree.tree_leaves(each(*x))])
            for each in (forward, copy.deepcopy(self.model))
        )
        return relative_error(actual, expected)


def run(settings: Settings) -> Iterator[Table]:
    names = [name for name in settings.models if name not in _TOO_LARGE]
    outcomes = {
        name: (_ours(name), _peer(name, settings.peer_cache or settings.folder))
        for name in with_progress(names, "Compiling for TOSA")
    }
    yield Table("TOSA int8: error against float", [_error_row(n, *o) for n, o in outcomes.items()])
    yield Table("TOSA int8: compile time", [_time_row(n, *o) for n, o in outcomes.items()])


def _ours(name: str) -> Outcome:
    task, programs = _Task.of(name), []
    quantize = ld.Quantize("int8", task.calibration)
    seconds = cpu_seconds(
        lambda: programs.append(ld.compile(task.exported, target="tosa", quantize=quantize))
    )
    return Outcome(task.error_of(programs[0].run), seconds)


def _peer(name: str, folder: Path) -> Outcome:
    record = folder / f"{name}.tosa-int8.executorch-{version('executorch')}.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = record.with_suffix(".partial")
        # At its time limit the process is killed, and what it recorded last stands.
        with contextlib.suppress(BrokenProcessPool):
            in_fresh_process(_record_peer, name, partial)
        partial.replace(record)
    return Outcome(**json.loads(record.read_text()))


def _record_peer(name: str, record: Path) -> None:
    from benchmarks import tosa_peer

    def note(outcome: Outcome) -> Outcome:
        record.write_text(json.dumps(asdict(outcome)))
        return outcome

    task, stages = _Task.of(name), []
    unfinished = note(Outcome(remark=f"stopped after {_PEER_CPU_SECONDS} s"))
    limit = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + _PEER_CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    try:
        seconds = cpu_seconds(
            lambda: stages.append(tosa_peer.quantize(task.exported, task.calibration))
        )
        remark = f"{unfinished.remark}; error of its quantized PyTorch graph"
        note(replace(unfinished, error=task.error_of(stages[0]), remark=remark))
        seconds += cpu_seconds(lambda: stages.append(tosa_peer.lower(stages[0], task.tests[0])))
    except Exception as error:
        note(Outcome(remark=f"fails with {type(error).__name__}"))
    else:
        note(Outcome(task.error_of(tosa_peer.on_reference_model(stages[1])), seconds))


def _error_row(name: str, ours: Outcome, peer: Outcome) -> dict[str, str]:
    assert ours.error is not None
    return {
        "Model": name,
        "Ours": f"{ours.error:.4f}",
        "ExecuTorch": f"{peer.error:.4f}" if peer.error else "",
        "Ratio": f"{ours.error / peer.error:.2f}" if peer.error else "",
        "Target": at_most(ours.error / peer.error, 1) if peer.error else "",
        "ExecuTorch's outcome": peer.remark,
    }


def _time_row(name: str, ours: Outcome, peer: Outcome) -> dict[str, str]:
    assert ours.seconds
    ratio = peer.seconds and peer.seconds / ours.seconds
    return {
        "Model": name,
        "Ours, s": f"{ours.seconds:.2f}",
        "ExecuTorch, s": f"{peer.seconds:.1f}" if peer.seconds else peer.remark.split(";")[0],
        "Ratio": f"{ratio:.0f}" if ratio else "",
        "Target": at_least(ratio, _COMPILE_RATIO_TARGET) if ratio else "",
    }
