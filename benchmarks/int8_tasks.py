"""A model to quantize, and the bounded process in which the peer compiles it for Arm's targets."""

import contextlib
import copy
import json
import resource
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from benchmarks.processes import in_fresh_process
from lowerdeck.verification import relative_error
from models.inputs import InputMaker

Batches = Sequence[tuple[Tensor, ...]]

_CALIBRATION_BATCHES = 8
_TEST_BATCHES = 8


@dataclass(frozen=True)
class Task:
    model: nn.Module
    exported: ExportedProgram
    calibration: Batches
    tests: Batches

    @staticmethod
    def of(model: nn.Module, make_inputs: InputMaker) -> "Task":
        calibration = [make_inputs() for _ in range(_CALIBRATION_BATCHES)]
        tests = [make_inputs() for _ in range(_TEST_BATCHES)]
        return Task(model, torch.export.export(model, calibration[0]), calibration, tests)

    def error_of(self, forward: Callable[..., Any]) -> float:
        actual, expected = (
            torch.cat([y.flatten() for x in self.tests for y in pytree.tree_leaves(each(*x))])
            for each in (forward, copy.deepcopy(self.model))
        )
        return relative_error(actual, expected)


def recorded(record: Path, measure: Callable[..., None], *arguments: str) -> dict[str, Any]:
    """What `measure(*arguments, path)` writes as JSON in a fresh process, or has written before."""
    if not record.exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        partial = record.with_suffix(".partial")
        # At its time limit the process is killed, and what it recorded last stands.
        with contextlib.suppress(BrokenProcessPool):
            in_fresh_process(measure, *arguments, partial)
        partial.replace(record)
    return dict(json.loads(record.read_text()))


def stop_process_after(cpu_seconds: int) -> None:
    limit = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + cpu_seconds
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
