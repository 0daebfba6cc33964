"""Int8 models on Ethos-U, compiled by Lowerdeck and by ExecuTorch, with the same Vela."""

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version

import torch

from benchmarks.flows import EXECUTORCH
from benchmarks.int8_tasks import Figures, Pair, PeerOutcome, Task, measure_peer, timed_peer
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table, at_most, span
from models import library, zoo
from models.unets import UNETS

_U55, _U85 = "ethos-u55-128", "ethos-u85-256"
_MEMORY_MODES = {_U55: "Shared_Sram", _U85: "Sram_Only"}
"""ExecuTorch's default modes, in which both sides are compiled."""
_ONE_LAYER_VIT = "vit_tiny_1_layer"

_TOO_LARGE = {"llama_50m", "convnext", "resnet18", "minilm", "whisper_encoder"}
_TOO_SLOW_FOR_PEER = {"lstm", "vit_tiny"}
"""ExecuTorch reaches its time limit on these models, so it is tried for one NPU only."""
_PARTLY_ON_PEERS_CPU = {("unet_bilinear", _U55)}
"""Vela's estimate for ExecuTorch's file would leave out some of these models' layers."""

_CYCLE_RATIO_TARGETS = {(_ONE_LAYER_VIT, _U55): 0.35, (_ONE_LAYER_VIT, _U85): 0.2}
_SRAM_RATIO_TARGETS = {
    ("ds_cnn", _U55): 0.87,
    ("resnet8", _U55): 0.87,
    ("mobilenet_v2", _U55): 0.45,
}
_COMPILE_SECONDS_TARGET = 20
"""The limit on Lowerdeck's compile time where ExecuTorch has no time to compare with."""


def run(settings: Settings) -> Results:
    names = [name for name in settings.models if name not in _TOO_LARGE]
    if "vit_tiny" in names:
        names.append(_ONE_LAYER_VIT)
    return _compare(settings, names, "Ethos-U in int8")


def run_unets(settings: Settings) -> Results:
    """Measure encoder-decoder CNNs. The README's headline is the zoo's alone."""
    return replace(_compare(settings, list(UNETS), "U-Nets on Ethos-U in int8"), headline="")


def _compare(settings: Settings, names: Sequence[str], title: str) -> Results:
    jobs = [(name, target) for name in names for target in (_U55, _U85)]
    pairs = in_parallel(functools.partial(_measure, settings), jobs, "Compiling for Ethos-U")
    rows, targets = [], []
    for job, pair in pairs.items():
        name, target = job
        rows.append(
            {
                "Model": name,
                "NPU": target,
                "NPU cycles": pair.cell("cycles"),
                "NPU scratch, bytes": pair.cell("sram"),
                **pair.common_cells(),
            }
        )
        label = f"{name} on {target}"
        cycles, sram = _CYCLE_RATIO_TARGETS.get(job, 1), _SRAM_RATIO_TARGETS.get(job, 1)
        targets += pair.targets(label, cycles=cycles, sram=sram)
        if pair.peer.remark:
            seconds = pair.ours["seconds"]
            targets.append(at_most(f"{label}: compile, s", seconds, _COMPILE_SECONDS_TARGET))
    table = Table(f"{title} (Lowerdeck / ExecuTorch)", rows)
    return Results([table], targets, _headline(list(pairs.values())))


def _headline(pairs: Sequence[Pair]) -> str:
    cycles, sram = ([r for pair in pairs if (r := pair.ratio(x))] for x in ("cycles", "sram"))
    if not cycles:
        return ""
    return (
        f"On Ethos-U, int8 models take {span(cycles)} of the cycles of ExecuTorch's files, in "
        f"{span(sram)} of the NPU's scratch, by Vela's estimate."
    )


def _measure(settings: Settings, job: tuple[str, str]) -> Pair:
    name, target = job
    task = _task(name)
    program, ours = task.measure_lowerdeck(target, memory_mode=_MEMORY_MODES[target])
    estimate = program.report.to_dict()["estimate"]
    # ExecuTorch's figures are Vela's alone, so ours too count only the NPU's cycles and scratch.
    ours |= {"cycles": estimate["npu_cycles"], "sram": estimate["npu_scratch_bytes"]}
    if name in _TOO_SLOW_FOR_PEER and target != _U55:
        return Pair(ours, PeerOutcome({}, "not tried"))
    if job in _PARTLY_ON_PEERS_CPU:
        return Pair(ours, PeerOutcome({}, "resizes on the CPU"))
    versions = f"{EXECUTORCH.name}.vela-{version('ethos-u-vela')}"
    record = settings.peer_folder / f"{name}.{target}.{versions}.json"
    return Pair(ours, measure_peer(record, _peer_stages(task, target)))


def _task(name: str) -> Task:
    if name in UNETS:
        return Task.of(*zoo.build(UNETS[name]))
    if name != _ONE_LAYER_VIT:
        return Task.of(*zoo.load(name))
    torch.manual_seed(0)
    model, make_inputs = library.vit_tiny(layers=1)
    return Task.of(model.eval().requires_grad_(False), make_inputs)


def _peer_stages(task: Task, target: str) -> Iterator[Figures]:
    from benchmarks.ethosu_peer import Build

    build = Build(task, target)
    with contextlib.redirect_stdout(io.StringIO()):
        _, seconds = timed_peer(build.compile)
    delegates = build.delegates(_MEMORY_MODES[target])
    yield {
        "seconds": seconds,
        "cycles": sum(each.cycles for each in delegates),
        "sram": max(each.sram_bytes for each in delegates),
    }
    yield {"error": task.error_of(build.on_reference_model())}
