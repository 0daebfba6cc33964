"""Int8 models on Ethos-U, compiled by us and by ExecuTorch, under one Vela."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch

import lowerdeck as ld
from benchmarks.int8_tasks import Task, recorded, stop_process_after
from benchmarks.suite import Settings, Table, at_least, at_most, with_progress
from benchmarks.timing import cpu_seconds
from models import library, zoo

U55, U85 = "ethos-u55-128", "ethos-u85-256"
ONE_LAYER_VIT = "vit_tiny_1_layer"

_MODELS = (
    "ds_cnn",
    "resnet8",
    "wake_words",
    "autoencoder",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "rnnt",
    "baby_llama",
    "lstm",
    "vit_tiny",
)
# The peer does not finish these, and is given its three minutes on one NPU only.
_TOO_SLOW_FOR_PEER = ("lstm", "vit_tiny")
_PEER_CPU_SECONDS = 180

_CYCLE_RATIO_TARGETS = {(ONE_LAYER_VIT, U55): 0.35, (ONE_LAYER_VIT, U85): 0.2}
_SRAM_RATIO_TARGETS = {("ds_cnn", U55): 0.87, ("resnet8", U55): 0.87, ("mobilenet_v2", U55): 0.45}
_COMPILE_RATIO_TARGET = 10
_SLOWEST_COMPILE_SECONDS = 20


@dataclass(frozen=True)
class Outcome:
    cycles: int = 0
    sram_bytes: int = 0
    error: float = 0
    """Relative L2 error against float, over all outputs of inputs that calibration never saw."""
    seconds: float = 0
    """Processor time from the exported program to the command streams, calibration included."""
    remark: str = ""
    """Why there are no figures."""


def run(settings: Settings) -> Iterator[Table]:
    names = [name for name in _MODELS if name in settings.models]
    names += [ONE_LAYER_VIT] * ("vit_tiny" in names)
    rows = []
    for name in with_progress(names, "Compiling for Ethos-U"):
        task = _task(name)
        for target in (U55, U85):
            peer = _peer(name, target, settings.peer_cache or settings.folder)
            rows.append((name, target, _ours(task, target), peer))
    yield Table(
        "Ethos-U: cycles", [_row(*row, "cycles", _CYCLE_RATIO_TARGETS, 1.01) for row in rows]
    )
    yield Table(
        "Ethos-U: SRAM bytes", [_row(*row, "sram_bytes", _SRAM_RATIO_TARGETS, 1) for row in rows]
    )
    yield Table("Ethos-U: error against float", [_row(*row, "error", {}, 1) for row in rows])
    yield Table("Ethos-U: compile time", [_time_row(*row) for row in rows])


def _task(name: str) -> Task:
    if name != ONE_LAYER_VIT:
        return Task.of(*zoo.load(name))
    torch.manual_seed(0)
    model, make_inputs = library.vit_tiny(layers=1)
    return Task.of(model.eval().requires_grad_(False), make_inputs)


def _ours(task: Task, target: str) -> Outcome:
    quantize, programs = ld.Quantize("int8", task.calibration), []
    seconds = cpu_seconds(
        lambda: programs.append(ld.compile(task.exported, target=target, quantize=quantize))
    )
    estimate = programs[0].report.to_dict()["estimate"]
    return Outcome(
        estimate["cycles"], estimate["sram_bytes"], task.error_of(programs[0].run), seconds
    )


def _peer(name: str, target: str, folder: Path) -> Outcome:
    if name in _TOO_SLOW_FOR_PEER and target != U55:
        return Outcome(remark="not tried")
    versions = f"executorch-{version('executorch')}.vela-{version('ethos-u-vela')}"
    record = folder / f"{name}.{target}.{versions}.json"
    return Outcome(**recorded(record, _record_peer, name, target))


def _record_peer(name: str, target: str, record: Path) -> None:
    from benchmarks.ethosu_peer import Build

    def note(outcome: Outcome) -> None:
        record.write_text(json.dumps(asdict(outcome)))

    task = _task(name)
    build = Build(task, target)
    note(Outcome(remark=f"stopped after {_PEER_CPU_SECONDS} s"))
    stop_process_after(_PEER_CPU_SECONDS)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            seconds = cpu_seconds(build.compile)
    except Exception as error:
        note(Outcome(remark=f"fails with {type(error).__name__}"))
        return
    delegates = build.delegates()
    cycles = sum(each.cycles for each in delegates)
    sram_bytes = max(each.sram_bytes for each in delegates)
    note(Outcome(cycles, sram_bytes, task.error_of(build.on_reference_model()), seconds))


def _row(
    name: str,
    target: str,
    ours: Outcome,
    peer: Outcome,
    figure: str,
    targets: dict[tuple[str, str], float],
    usual_target: float,
) -> dict[str, str]:
    mine, theirs = getattr(ours, figure), getattr(peer, figure)
    form = ".4f" if figure == "error" else ","
    return {
        "Model": name,
        "NPU": target,
        "Ours": format(mine, form),
        "ExecuTorch": peer.remark or format(theirs, form),
        "Ratio": f"{mine / theirs:.2f}" if theirs else "",
        "Target": at_most(mine / theirs, targets.get((name, target), usual_target))
        if theirs
        else "",
    }


def _time_row(name: str, target: str, ours: Outcome, peer: Outcome) -> dict[str, str]:
    ratio = peer.seconds / ours.seconds
    return {
        "Model": name,
        "NPU": target,
        "Ours, s": f"{ours.seconds:.2f}",
        "ExecuTorch, s": peer.remark or f"{peer.seconds:.1f}",
        "Ratio": f"{ratio:.0f}" if ratio else "",
        "Target": at_least(ratio, _COMPILE_RATIO_TARGET)
        if ratio
        else at_most(ours.seconds, _SLOWEST_COMPILE_SECONDS),
    }
