"""Float32 models on one thread, beside ONNX Runtime, an expert's ExecuTorch, and the hardware."""

import statistics
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from torch.export import ExportedProgram

from benchmarks import expert, floors
from benchmarks.builds import Flow, build
from benchmarks.flows import LOWERDECK
from benchmarks.latency import Race, run_races
from benchmarks.suite import Settings, Table, at_least, with_progress
from benchmarks.workloads import Workload
from lowerdeck.verification import TOLERANCE

_WITH_STATE = ("baby_llama", "llama_50m")
"""ONNX has no state."""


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
        builds = [build(LOWERDECK, name, folder), *(build(x, name, cache) for x in rivals[name])]
        workload = Workload.of(name).save(folder / f"{name}.workload")
        races[name] = Race([each.path for each in builds], workload, expert.load_operators)
        demands[name] = floors.demand_of(name)
        races[f"{name}'s weights"] = floors.streaming_race(demands[name].weights, folder)

    results = run_races(races, 1, settings.seconds)
    products_a_second = floors.PEAK_PRODUCTS / results["peak"][0].best_seconds
    rows, leads = [], []
    for name in settings.models:
        assert all(each.error <= TOLERANCE for each in results[name]), f"a file of {name} is wrong"
        ours, *others = results[name]
        lead = dict(zip(rivals[name], map(ours.speed_up_over, others), strict=True))
        streaming = results[f"{name}'s weights"][0].best_seconds
        floor = max(demands[name].arithmetic / products_a_second, streaming)
        leads += [lead[_ONNX]] if _ONNX in lead else []
        rows.append(
            {
                "Model": name,
                "Ours, ms": f"{ours.best_seconds * 1000:.3f}",
                "Over ONNX Runtime": _ratio(lead.get(_ONNX)),
                "Over an expert's ExecuTorch": _ratio(lead.get(expert.EXPERT)),
                "Floor, ms": f"{floor * 1000:.3f}",
                "Set by": "weights" if floor == streaming else "arithmetic",
            }
        )
    if leads:
        mean = statistics.geometric_mean(leads)
        rows.append(
            {"Model": "geometric mean", "Over ONNX Runtime": f"{mean:.2f} ({at_least(mean, 1)})"}
        )
    yield Table(
        f"Speed-ups on 1 thread, which peaks at {products_a_second / 5e8:.0f} GFLOP/s", rows
    )


def _ratio(lead: float | None) -> str:
    return f"{lead:.2f}" if lead else ""
