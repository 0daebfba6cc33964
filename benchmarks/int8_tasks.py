"""What the TOSA, Ethos-U and HiFi suites share: a model with its data, and each side's figures."""

import copy
import json
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.builds import COMPILE_RATIO_TARGET
from benchmarks.suite import Row, at_least, at_most
from benchmarks.timing import timed
from lowerdeck.verification import relative_error
from models.inputs import InputMaker

_Result = TypeVar("_Result")

Batches = Sequence[tuple[Tensor, ...]]
Figures = dict[str, float]
"""Measurements by name. Every suite has "error" from `Task.error_of`, and compile "seconds"."""

_CALIBRATION_BATCHES = 8
_TEST_BATCHES = 8
_PEER_CPU_SECONDS = 240


@dataclass(frozen=True)
class Task:
    """A model, the batches that calibrate it, and other batches that measure its error."""

    model: nn.Module
    calibration: Batches
    tests: Batches

    @staticmethod
    def of(model: nn.Module, make_inputs: InputMaker) -> "Task":
        calibration = [make_inputs() for _ in range(_CALIBRATION_BATCHES)]
        return Task(model, calibration, [make_inputs() for _ in range(_TEST_BATCHES)])

    def export(self) -> torch.export.ExportedProgram:
        """Export a copy of the model, so that calibration leaves the original's state alone."""
        return torch.export.export(copy.deepcopy(self.model), self.calibration[0])

    def error_of(self, forward: Callable[..., Any]) -> float:
        """Return the relative L2 error against the float model, over all outputs of the tests."""
        actual, expected = (
            torch.cat([y.flatten() for x in self.tests for y in pytree.tree_leaves(each(*x))])
            for each in (forward, copy.deepcopy(self.model))
        )
        return relative_error(actual, expected)

    def measure_lowerdeck(self, target: str, **options: str) -> tuple[ld.Program, Figures]:
        """Compile the model in int8, and return the program with its error and compile time."""
        exported, quantize = self.export(), ld.Quantize("int8", self.calibration)
        program, seconds = timed(
            lambda: ld.compile(exported, target=target, quantize=quantize, options=options)
        )
        return program, {"error": self.error_of(program.run), "seconds": seconds}


@dataclass(frozen=True)
class PeerOutcome:
    figures: Figures
    remark: str = ""
    """Why some or all of the figures are missing."""


class _OutOfTime(BaseException):
    """Stops the peer. It is no `Exception`, so that the peer's own handlers let it through."""


class _PeerError(Exception):
    """An exception from the peer's compiler. Any other is a fault of the benchmark."""


def timed_peer(action: Callable[[], _Result]) -> tuple[_Result, float]:
    """Time a call of the peer's compiler, whose failure `measure_peer` records as an outcome."""
    try:
        return timed(action)
    except Exception as error:
        raise _PeerError(f"fails with {type(error).__name__}") from error


def measure_peer(record: Path, stages: Iterable[Figures]) -> PeerOutcome:
    """Return the outcome saved in `record`. If there is none, run the stages and save theirs.

    If the peer fails or reaches its time limit, the figures of its finished stages are kept.
    """
    if not record.exists():
        record.write_text(json.dumps(asdict(_run_with_time_limit(stages))))
    return PeerOutcome(**json.loads(record.read_text()))


def _run_with_time_limit(stages: Iterable[Figures]) -> PeerOutcome:
    def stop(*_: object) -> NoReturn:
        raise _OutOfTime

    figures: Figures = {}
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _PEER_CPU_SECONDS)
    try:
        for stage in stages:
            figures |= stage
    except _OutOfTime:
        return PeerOutcome(figures, f"stopped after {_PEER_CPU_SECONDS} s")
    except _PeerError as error:
        return PeerOutcome(figures, str(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return PeerOutcome(figures)


@dataclass(frozen=True)
class Pair:
    """Lowerdeck's figures and the peer's outcome, for one model on one target."""

    ours: Figures
    peer: PeerOutcome

    def cell(self, figure: str, spec: str = ",") -> str:
        """Format one figure as "Lowerdeck's / the peer's"."""
        theirs = self.peer.figures.get(figure)
        return f"{self.ours[figure]:{spec}} / {'none' if theirs is None else format(theirs, spec)}"

    def ratio(self, figure: str) -> float | None:
        """Return Lowerdeck's figure over the peer's, or None if the peer has none."""
        theirs = self.peer.figures.get(figure)
        return self.ours[figure] / theirs if theirs else None

    def common_cells(self) -> Row:
        """Return the cells that every suite has: compile time, and any remark.

        The error is only judged beside the peer's, since on random weights its size says little.
        """
        cells = {"Compile, s": self.cell("seconds", ".2f")}
        return cells | {"ExecuTorch": self.peer.remark} if self.peer.remark else cells

    def targets(self, label: str, **max_ratios: float) -> list[Row]:
        """Judge the compile time, the error, and each named figure's ratio to the peer's."""
        rows = [
            at_most(f"{label}: {figure} over ExecuTorch's", ratio, limit)
            for figure, limit in {"error": 1, **max_ratios}.items()
            if (ratio := self.ratio(figure)) is not None
        ]
        if ratio := self.ratio("seconds"):
            rows.append(at_least(f"{label}: compile speed-up", 1 / ratio, COMPILE_RATIO_TARGET))
        return rows
