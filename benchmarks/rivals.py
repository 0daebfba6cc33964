"""Float32 models on one thread, beside ONNX Runtime, an expert's ExecuTorch, and the hardware."""

import statistics
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import torch
from torch.export import ExportedProgram

from benchmarks import expert, floors
from benchmarks.builds import Flow, build
from benchmarks.flows import LOWERDECK, LOWERDECK_FOR_AVX2
from benchmarks.latency import Race, run_races
from benchmarks.suite import Settings, Table, at_least, with_progress
from benchmarks.workloads import Workload
from lowerdeck.verification import TOLERANCE

_WITH_STATE = ("baby_llama", "llama_50m")
"""ONNX has no state."""


def _write_onnx(exported: ExportedProgram, path: Path) -> None:
    torch.onnx.export(exported, f=path, external_data=False, verbose=False)


_ONNX = Flow(f"torch-{version('torch')}", ".onnx", _write_onnx)

_OVER_ONNX, _TUNED_OVER_ONNX = "Over ONNX Runtime", "The same, tuned for AVX2"
_OVER_EXPERT = "Over an expert's ExecuTorch"
# Each pair races alone: a file that follows another on its own runtime finds the caches warm.
_PAIRS = {
    _OVER_ONNX: (LOWERDECK, _ONNX),
    _TUNED_OVER_ONNX: (LOWERDECK_FOR_AVX2, _ONNX),
    _OVER_EXPERT: (LOWERDECK, expert.EXPERT),
}


def run(settings: Settings) -> Iterator[Table]:
    folder, cache = settings.folder, settings.peer_cache or settings.folder
    races, demands = {"peak": floors.peak_race(folder)}, {}
    for name in with_progress(settings.models, "Compiling"):
        workload = Workload.of(name).save(folder / f"{name}.workload")
        for column in _columns(name):
            our_flow, their_flow = _PAIRS[column]
            files = [build(our_flow, name, folder).path, build(their_flow, name, cache).path]
            races[f"{name}: {column}"] = Race(files, workload, expert.load_operators)
        demands[name] = floors.demand_of(name)
        races[f"{name}'s weights"] = floors.streaming_race(demands[name].weights, folder)

    results = run_races(races, 1, settings.seconds)
    products_a_second = floors.PEAK_PRODUCTS / results["peak"][0].best_seconds
    rows = []
    leads: dict[str, dict[str, float]] = {column: {} for column in _PAIRS}
    for name in settings.models:
        pairs = {column: results[f"{name}: {column}"] for column in _columns(name)}
        for column, (ours, theirs) in pairs.items():
            assert max(ours.error, theirs.error) <= TOLERANCE, f"a file of {name} is wrong"
            leads[column][name] = ours.speed_up_over(theirs)
        untuned, _ = pairs.get(_OVER_ONNX) or pairs[_OVER_EXPERT]
        streaming = results[f"{name}'s weights"][0].best_seconds
        floor = max(demands[name].arithmetic / products_a_second, streaming)
        rows.append(
            {
                "Model": name,
                "Ours, ms": f"{untuned.best_seconds * 1000:.3f}",
                **{column: _ratio(leads[column].get(name)) for column in _PAIRS},
                "Floor, ms": f"{floor * 1000:.3f}",
                "Set by": "weights" if floor == streaming else "arithmetic",
            }
        )
    if leads[_OVER_ONNX]:
        means = {column: _mean(leads[column]) for column in (_OVER_ONNX, _TUNED_OVER_ONNX)}
        rows.append({"Model": "geometric mean", **means})
    yield Table(
        f"Speed-ups on 1 thread, which peaks at {products_a_second / 5e8:.0f} GFLOP/s", rows
    )


def _columns(name: str) -> list[str]:
    beside_onnx = [] if name in _WITH_STATE else [_OVER_ONNX, _TUNED_OVER_ONNX]
    return [*beside_onnx, _OVER_EXPERT] if name in expert.MODELS else beside_onnx


def _ratio(lead: float | None) -> str:
    return f"{lead:.2f}" if lead else ""


def _mean(leads: Mapping[str, float]) -> str:
    mean = statistics.geometric_mean(leads.values())
    return f"{mean:.2f} ({at_least(mean, 1)})"
