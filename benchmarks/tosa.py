"""Int8 models on TOSA, compiled by us and by ExecuTorch, on Arm's reference model."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import lowerdeck as ld
from benchmarks.int8_tasks import Task, recorded, stop_process_after
from benchmarks.suite import Settings, Table, at_least, at_most, with_progress
from benchmarks.timing import cpu_seconds
from models import zoo

# The reference model takes minutes for each call of these.
_TOO_LARGE = {"llama_50m", "minilm", "whisper_encoder"}
_PEER_CPU_SECONDS = 200
_COMPILE_RATIO_TARGET = 10


@dataclass(frozen=True)
class Outcome:
    error: float | None = None
    """Relative L2 error against float, over all outputs of inputs that calibration never saw."""
    seconds: float | None = None
    """Processor time from the exported program to TOSA, calibration included."""
    remark: str = ""


def run(settings: Settings) -> Iterator[Table]:
    names = [name for name in settings.models if name not in _TOO_LARGE]
    outcomes = {
        name: (_ours(name), _peer(name, settings.peer_cache or settings.folder))
        for name in with_progress(names, "Compiling for TOSA")
    }
    yield Table("TOSA int8: error against float", [_error_row(n, *o) for n, o in outcomes.items()])
    yield Table("TOSA int8: compile time", [_time_row(n, *o) for n, o in outcomes.items()])


def _ours(name: str) -> Outcome:
    task, programs = Task.of(*zoo.load(name)), []
    quantize = ld.Quantize("int8", task.calibration)
    seconds = cpu_seconds(
        lambda: programs.append(ld.compile(task.exported, target="tosa", quantize=quantize))
    )
    return Outcome(task.error_of(programs[0].run), seconds)


def _peer(name: str, folder: Path) -> Outcome:
    record = folder / f"{name}.tosa-int8.executorch-{version('executorch')}.json"
    return Outcome(**recorded(record, _record_peer, name))


def _record_peer(name: str, record: Path) -> None:
    from benchmarks import tosa_peer

    def note(outcome: Outcome) -> Outcome:
        record.write_text(json.dumps(asdict(outcome)))
        return outcome

    task, stages = Task.of(*zoo.load(name)), []
    unfinished = note(Outcome(remark=f"stopped after {_PEER_CPU_SECONDS} s"))
    stop_process_after(_PEER_CPU_SECONDS)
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
