"""Float32 models on one thread, beside ONNX Runtime, an expert's ExecuTorch, and the hardware."""

import statistics
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from torch.export import ExportedProgram

from benchmarks import expert, floors
from benchmarks.builds import Flow, build
from benchmarks.flows import LOWERDECK, LOWERDECK_FOR_AVX2
from benchmarks.latency import Race, Result, run_races
from benchmarks.suite import Settings, Table, at_least, with_progress
from benchmarks.workloads import Workload
from lowerdeck.verification import TOLERANCE

_WITH_STATE = ("baby_llama", "llama_50m")
"""ONNX has no state."""
_OVER_ONNX, _TUNED_OVER_ONNX = "Over ONNX Runtime", "The same, tuned for AVX2"


def _write_onnx(exported: ExportedProgram, path: Path) -> None:
    torch.onnx.export(exported, f=path, external_data=False, verbose=False)


_ONNX = Flow(f"torch-{version('torch')}", ".onnx", _write_onnx)


def run(settings: Settings) -> Iterator[Table]:
    folder, cache = settings.folder, settings.peer_cache or settings.folder
    races, rivals, demands = {"peak": floors.peak_race(folder)}, {}, {}
    for name in with_progress(settings.models, "Compiling"):
        rivals[name] = [_ONNX] * (name not in _WITH_STATE) + [expert.EXPERT] * (
            name in expert.MODELS
        )
        builds = [build(flow, name, folder) for flow in (LOWERDECK, LOWERDECK_FOR_AVX2)]
        builds += [build(flow, name, cache) for flow in rivals[name]]
        workload = Workload.of(name).save(folder / f"{name}.workload")
        races[name] = Race([each.path for each in builds], workload, expert.load_operators)
        demands[name] = floors.demand_of(name)
        races[f"{name}'s weights"] = floors.streaming_race(demands[name].weights, folder)

    results = run_races(races, 1, settings.seconds)
    products_a_second = floors.PEAK_PRODUCTS / results["peak"][0].best_seconds
    rows = []
    leads: dict[str, list[float]] = {_OVER_ONNX: [], _TUNED_OVER_ONNX: []}
    for name in settings.models:
        assert all(each.error <= TOLERANCE for each in results[name]), f"a file of {name} is wrong"
        ours, tuned, *others = results[name]
        theirs = dict(zip(rivals[name], others, strict=True))
        streaming = results[f"{name}'s weights"][0].best_seconds
        floor = max(demands[name].arithmetic / products_a_second, streaming)
        if _ONNX in theirs:
            leads[_OVER_ONNX].append(ours.speed_up_over(theirs[_ONNX]))
            leads[_TUNED_OVER_ONNX].append(tuned.speed_up_over(theirs[_ONNX]))
        rows.append(
            {
                "Model": name,
                "Ours, ms": f"{ours.best_seconds * 1000:.3f}",
                _OVER_ONNX: _lead(ours, theirs.get(_ONNX)),
                _TUNED_OVER_ONNX: _lead(tuned, theirs.get(_ONNX)),
                "Over an expert's ExecuTorch": _lead(ours, theirs.get(expert.EXPERT)),
                "Floor, ms": f"{floor * 1000:.3f}",
                "Set by": "weights" if floor == streaming else "arithmetic",
            }
        )
    if leads[_OVER_ONNX]:
        means = {column: statistics.geometric_mean(each) for column, each in leads.items()}
        cells = {column: f"{mean:.2f} ({at_least(mean, 1)})" for column, mean in means.items()}
        rows.append({"Model": "geometric mean", **cells})
    yield Table(
        f"Speed-ups on 1 thread, which peaks at {products_a_second / 5e8:.0f} GFLOP/s", rows
    )


def _lead(ours: Result, theirs: Result | None) -> str:
    return f"{ours.speed_up_over(theirs):.2f}" if theirs else ""
