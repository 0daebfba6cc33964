"""Int8 models for HiFi, compiled by us and by ExecuTorch's Cadence flow."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Settings, Table, at_least, at_most, with_progress
from benchmarks.timing import cpu_seconds
from lowerdeck.report import Report
from lowerdeck.verification import relative_error
from models import zoo
from models.llama import Llama, decode_step

_CNNS = ("ds_cnn", "resnet8", "wake_words")
_MODELS = (*_CNNS, "autoencoder", "lstm", "rnnt", "baby_llama")
_ARENA_TARGETS = {
    "autoencoder": 1_000,
    "ds_cnn": 16_500,
    "resnet8": 50_000,
    "wake_words": 56_000,
    "baby_llama": 150_000,
}
_CALIBRATION_BATCHES, _TEST_BATCHES = 16, 32
_CALLS_RATIO_TARGET, _COMPILE_RATIO_TARGET = 0.6, 10


@dataclass(frozen=True)
class Outcome:
    error: float
    """Relative L2 error against float, over all outputs of inputs that calibration never saw."""
    seconds: float
    """Processor time after `torch.export`, calibration included."""
    calls: int
    arena_bytes: int


class _Task:
    def __init__(self, name: str) -> None:
        self._model, make_inputs = zoo.load(name)
        self.calibration, self._tests = (
            [decode_step(self._model.config, position) for position in range(count)]
            if isinstance(self._model, Llama)
            else [make_inputs() for _ in range(count)]
            for count in (_CALIBRATION_BATCHES, _TEST_BATCHES)
        )

    def fresh_model(self) -> torch.nn.Module:
        return copy.deepcopy(self._model)

    def error_of(self, forward: Callable[..., Any]) -> float:
        def results(each: Callable[..., Any]) -> Tensor:
            leaves = (y for inputs in self._tests for y in pytree.tree_leaves(each(*inputs)))
            return torch.cat([y.flatten() for y in leaves])

        return relative_error(results(forward), results(self.fresh_model()))


def run(settings: Settings) -> Iterator[Table]:
    names = [name for name in settings.models if name in _MODELS]
    rows = [
        _rows(name, *_ours(name), _peer(name, settings.peer_cache or settings.folder))
        for name in with_progress(names, "Compiling for HiFi")
    ]
    for title in rows[0] if rows else ():
        yield Table(f"HiFi int8: {title}", [each[title] for each in rows])


def _ours(name: str) -> tuple[Outcome, Sequence[Report]]:
    """With float ends on HiFi 4, and the reports with integer ends on both cores."""
    task, programs = _Task(name), []
    exported = torch.export.export(task.fresh_model(), task.calibration[0])

    def compile_for(target: str, io: Any = None) -> ld.Program:
        quantize = ld.Quantize("int8", task.calibration, io=io)
        return ld.compile(exported, target=target, quantize=quantize)

    all_integer = [compile_for(target, "int8").report for target in ("hifi4", "hifi5")]
    seconds = cpu_seconds(lambda: programs.append(compile_for("hifi4")))
    report = programs[0].report
    calls = sum(report.kernel_calls.values())
    outcome = Outcome(task.error_of(programs[0].run), seconds, calls, report.memory.arena_bytes)
    return outcome, all_integer


def _peer(name: str, folder: Path) -> Outcome:
    record = folder / f"{name}.cadence-int8.executorch-{version('executorch')}.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(asdict(in_fresh_process(_measure_peer, name))))
    return Outcome(**json.loads(record.read_text()))


def _measure_peer(name: str) -> Outcome:
    from benchmarks import hifi_peer

    task, stages = _Task(name), []
    exported = hifi_peer.export(task.fresh_model(), task.calibration[0])
    seconds = cpu_seconds(lambda: stages.append(hifi_peer.quantize(exported, task.calibration)))
    # Calibration leaves a cache filled, but each decode step masks what it has not written yet.
    error = task.error_of(stages[0])
    seconds += cpu_seconds(lambda: stages.append(hifi_peer.lower(stages[0], task.calibration[0])))
    return Outcome(error, seconds, *stages[1])


def _rows(
    name: str, ours: Outcome, all_integer: Sequence[Report], peer: Outcome
) -> dict[str, dict[str, str]]:
    errors, calls = ours.error / peer.error, ours.calls / peer.calls
    speed_up, memory = peer.seconds / ours.seconds, all_integer[0].memory
    hifi4, hifi5 = (report.to_dict()["estimate"] for report in all_integer)
    budget = _ARENA_TARGETS.get(name)
    tables = {
        "error against float": {
            "Ours": f"{ours.error:.4f}",
            "ExecuTorch": f"{peer.error:.4f}",
            "Ratio": f"{errors:.2f}",
            "Target": at_most(errors, 1),
        },
        "kernel calls": {
            "Ours": str(ours.calls),
            "ExecuTorch": str(peer.calls),
            "Ratio": f"{calls:.2f}",
            "Target": at_most(calls, _CALLS_RATIO_TARGET) if name in _CNNS else "",
        },
        "compile time": {
            "Ours, s": f"{ours.seconds:.2f}",
            "ExecuTorch, s": f"{peer.seconds:.1f}",
            "Ratio": f"{speed_up:.0f}",
            "Target": at_least(speed_up, _COMPILE_RATIO_TARGET),
        },
        "bytes of activations and state": {
            "ExecuTorch": f"{peer.arena_bytes:,}",
            "Ours, float ends": f"{ours.arena_bytes:,}",
            "Ours, integer ends": f"{memory.arena_bytes:,}",
            "Target": at_most(memory.arena_bytes, budget) if budget else "",
            "Scratch": f"{memory.scratch_bytes:,}",
        },
        "work, with integer ends": {
            "Multiply-accumulates": f"{hifi4['macs']:,}",
            "In nnlib": f"{hifi4['nnlib_macs'] / hifi4['macs']:.1%}",
            "Least cycles, HiFi 4": f"{hifi4['cycles']:,}",
            "Least cycles, HiFi 5": f"{hifi5['cycles']:,}",
        },
    }
    return {title: {"Model": name, **row} for title, row in tables.items()}
