"""Int8 models for HiFi, compiled by Lowerdeck and by ExecuTorch's Cadence flow."""

import copy
import functools
from collections.abc import Iterator

import lowerdeck as ld
from benchmarks import hifi_audio
from benchmarks.flows import EXECUTORCH
from benchmarks.int8_tasks import Figures, Pair, Task, measure_peer, timed_peer
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Row, Settings, Table, at_most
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
_CNN_CALLS_RATIO_TARGET = 0.6
_CALIBRATION_BATCHES, _TEST_BATCHES = 16, 32


def run(settings: Settings) -> Results:
    names = [name for name in settings.models if name in _MODELS]
    measured = in_parallel(functools.partial(_measure, settings), names, "Compiling for HiFi")
    float_rows, integer_rows, targets = [], [], []
    for name, (pair, integer_arena, integer_cells) in measured.items():
        cells = {"Kernel calls": pair.cell("calls"), "Arena, bytes": pair.cell("arena")}
        float_rows.append({"Model": name, **cells, **pair.common_cells()})
        integer_rows.append({"Model": name, "Arena, bytes": f"{integer_arena:,}", **integer_cells})
        max_ratios = {"calls": _CNN_CALLS_RATIO_TARGET} if name in _CNNS else {}
        targets += pair.targets(name, **max_ratios)
        if name in _ARENA_TARGETS:
            targets.append(at_most(f"{name}: arena, int8 I/O", integer_arena, _ARENA_TARGETS[name]))
    tables = [
        Table("HiFi 4 in int8, with float inputs and outputs (Lowerdeck / ExecuTorch)", float_rows),
        Table("Lowerdeck's files with int8 inputs and outputs", integer_rows),
    ]
    audio = hifi_audio.run()
    return Results([*tables, *audio.tables], [*targets, *audio.targets])


def _measure(settings: Settings, name: str) -> tuple[Pair, int, Row]:
    """Return both sides' figures with float I/O, then the arena and other cells with int8 I/O."""
    task = _task(name)
    exported, quantize = task.export(), ld.Quantize("int8", task.calibration, io="int8")
    hifi4, hifi5 = (
        ld.compile(exported, target=target, quantize=quantize).report
        for target in ("hifi4", "hifi5")
    )
    estimate = hifi4.to_dict()["estimate"]
    integer_cells = {
        "Scratch, bytes": f"{hifi4.memory.scratch_bytes:,}",
        "Multiply-accumulates": f"{estimate['macs']:,}",
        "In nnlib": f"{estimate['nnlib_macs'] / estimate['macs']:.1%}",
        "Least cycles, HiFi 4": f"{estimate['cycles']:,}",
        "Least cycles, HiFi 5": f"{hifi5.to_dict()['estimate']['cycles']:,}",
    }

    program, ours = task.measure_lowerdeck("hifi4")
    report = program.report
    ours |= {"calls": sum(report.kernel_calls.values()), "arena": report.memory.arena_bytes}
    record = settings.peer_folder / f"{name}.cadence.{EXECUTORCH.name}.json"
    peer = measure_peer(record, _peer_stages(task))
    return Pair(ours, peer), hifi4.memory.arena_bytes, integer_cells


def _task(name: str) -> Task:
    """Build a model's task. A llama's batches are the steps of one sequence, in order."""
    model, make_inputs = zoo.load(name)
    calibration, tests = (
        [decode_step(model.config, position) for position in range(count)]
        if isinstance(model, Llama)
        else [make_inputs() for _ in range(count)]
        for count in (_CALIBRATION_BATCHES, _TEST_BATCHES)
    )
    return Task(model, calibration, tests)


def _peer_stages(task: Task) -> Iterator[Figures]:
    from benchmarks import hifi_peer

    exported = hifi_peer.export(copy.deepcopy(task.model), task.calibration[0])
    quantized, quantizing = timed_peer(lambda: hifi_peer.quantize(exported, task.calibration))
    # Calibration leaves a cache filled, but each decode step masks what it has not written yet.
    yield {"error": task.error_of(quantized)}
    (calls, arena), lowering = timed_peer(lambda: hifi_peer.lower(quantized, task.calibration[0]))
    yield {"seconds": quantizing + lowering, "calls": calls, "arena": arena}
