"""Int8 models on TOSA, compiled by Lowerdeck and by ExecuTorch, on Arm's reference model."""

import functools
from collections.abc import Iterator

from benchmarks.flows import EXECUTORCH
from benchmarks.int8_tasks import Figures, Pair, Task, measure_peer, timed_peer
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table
from models import zoo

_TOO_LARGE = {"llama_50m", "convnext", "minilm", "whisper_encoder"}
"""The reference model takes minutes for each call of these models."""


def run(settings: Settings) -> Results:
    names = [name for name in settings.models if name not in _TOO_LARGE]
    pairs = in_parallel(functools.partial(_measure, settings), names, "Compiling for TOSA")
    rows = [{"Model": name, **pair.common_cells()} for name, pair in pairs.items()]
    targets = [row for name, pair in pairs.items() for row in pair.targets(name)]
    return Results([Table("TOSA in int8 (Lowerdeck / ExecuTorch)", rows)], targets)


def _measure(settings: Settings, name: str) -> Pair:
    task = Task.of(*zoo.load(name))
    _, ours = task.measure_lowerdeck("tosa")
    record = settings.peer_folder / f"{name}.tosa.{EXECUTORCH.name}.json"
    return Pair(ours, measure_peer(record, _peer_stages(task)))


def _peer_stages(task: Task) -> Iterator[Figures]:
    from benchmarks import tosa_peer

    exported = task.export()
    quantized, quantizing = timed_peer(lambda: tosa_peer.quantize(exported, task.calibration))
    # If lowering does not finish, the table shows the error of the quantized PyTorch graph.
    yield {"error": task.error_of(quantized)}
    lowered, lowering = timed_peer(lambda: tosa_peer.lower(quantized, task.tests[0]))
    error = task.error_of(tosa_peer.on_reference_model(lowered))
    yield {"error": error, "seconds": quantizing + lowering}
