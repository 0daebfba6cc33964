"""Float32 models on XNNPACK, compiled by Lowerdeck and by ExecuTorch, on the same runtime."""

import functools
import os
import statistics
from pathlib import Path

from benchmarks.builds import COMPILE_RATIO_TARGET, Build, build
from benchmarks.flows import EXECUTORCH, LOWERDECK
from benchmarks.latency import Comparison, Timing, time_files
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Row, Settings, Table, at_least, at_most, megabytes, span
from benchmarks.workloads import saved_workload
from lowerdeck.pte import describe
from lowerdeck.verification import TOLERANCE

_ONE_THREAD_SPEED_UP_TARGETS = {
    "resnet18": 1.3,
    "vit_tiny": 2.0,
    "minilm": 1.5,
    "whisper_encoder": 2.7,
    "lstm": 2.0,
    "rnnt": 1.15,
    "llama_50m": 2.0,
}
_DEFAULT_SPEED_UP_TARGET = 0.97
"""Any other file should be no slower than ExecuTorch's, within the noise of timing."""


def run(settings: Settings) -> Results:
    builds = in_parallel(functools.partial(_build_both, settings), settings.models, "Compiling")
    comparisons = {
        name: Comparison([ours.path, peer.path], workload)
        for name, (ours, peer, workload) in builds.items()
    }
    cores = os.cpu_count() or 1
    timings = {n: time_files(comparisons, n, settings.seconds) for n in sorted({1, cores})}

    latency_rows, file_rows, targets, speed_ups, compile_ratios = [], [], [], [], []
    for name, (our_build, peer_build, _) in builds.items():
        ours, peer = timings[1][name]
        speed_up, threaded = ours.speed_up_over(peer), Timing.speed_up_over(*timings[cores][name])
        compile_ratio = peer_build.compile_seconds / our_build.compile_seconds
        latency_rows.append(
            {
                "Model": name,
                "Lowerdeck, ms": ours.milliseconds,
                "ExecuTorch, ms": peer.milliseconds,
                "Speed-up": f"{speed_up:.2f}",
                f"Speed-up on {cores} threads": f"{threaded:.2f}",
                "Error (Lowerdeck / ExecuTorch)": f"{ours.error:.1e} / {peer.error:.1e}",
            }
        )
        file_rows.append(_file_row(name, our_build, peer_build))
        goal = _ONE_THREAD_SPEED_UP_TARGETS.get(name, _DEFAULT_SPEED_UP_TARGET)
        targets += [
            at_least(f"{name}: speed-up", speed_up, goal),
            at_least(f"{name}: speed-up on all cores", threaded, _DEFAULT_SPEED_UP_TARGET),
            at_most(f"{name}: error", ours.error, TOLERANCE),
            at_least(f"{name}: compile speed-up", compile_ratio, COMPILE_RATIO_TARGET),
        ]
        speed_ups.append(speed_up)
        compile_ratios.append(compile_ratio)

    tables = [
        Table("Latency on 1 thread", latency_rows),
        Table("Compile time and files (Lowerdeck / ExecuTorch)", file_rows),
    ]
    headline = (
        f"On ExecuTorch's runtime, {len(builds)} unmodified float32 models run {span(speed_ups)} "
        f"times as fast as with its own compiler (geometric mean "
        f"{statistics.geometric_mean(speed_ups):.2f}), and compile "
        f"{span(compile_ratios, ',.0f')} times as fast."
    )
    return Results(tables, targets, headline)


def _build_both(settings: Settings, name: str) -> tuple[Build, Build, Path]:
    """Return Lowerdeck's build of a model, ExecuTorch's build, and the model's saved workload."""
    return (
        build(LOWERDECK, name, settings.folder),
        build(EXECUTORCH, name, settings.peer_folder),
        saved_workload(name, settings.folder),
    )


def _file_row(name: str, ours: Build, peer: Build) -> Row:
    our_cells, peer_cells = _file_cells(ours.path), _file_cells(peer.path)
    return {
        "Model": name,
        "torch.export, s": f"{ours.export_seconds:.2f}",
        "Compile, s": f"{ours.compile_seconds:.2f} / {peer.compile_seconds:.1f}",
        **{key: f"{our_cells[key]} / {peer_cells[key]}" for key in our_cells},
    }


def _file_cells(path: Path) -> Row:
    description = describe(path)
    assert description
    details = description.details
    return {
        "Delegate calls": str(sum(details["delegate_calls"].values())),
        "Kernel calls": str(sum(details["kernel_calls"].values())),
        "File, MB": megabytes(details["file_bytes"]),
        "Arena, MB": megabytes(details["arena_bytes"]),
    }
