"""Float32 models on XNNPACK, compiled by us and by ExecuTorch, on the same runtime."""

import os
from collections.abc import Iterator

from benchmarks.builds import Build, build
from benchmarks.flows import EXECUTORCH, LOWERDECK
from benchmarks.latency import Race, Result, latency_row, run_races
from benchmarks.suite import Settings, Table, at_least, at_most, megabytes, with_progress
from benchmarks.workloads import Workload
from lowerdeck.pte import describe
from lowerdeck.verification import TOLERANCE

_SPEED_UP_TARGETS = {
    "resnet18": 1.3,
    "vit_tiny": 2.0,
    "minilm": 1.5,
    "whisper_encoder": 2.7,
    "lstm": 2.0,
    "rnnt": 1.15,
    "llama_50m": 2.0,
}
"""On one thread."""
_SPEED_UP_FLOOR = 0.97
"""No slower, within the noise of timing."""
_COMPILE_RATIO_TARGET = 10


def run(settings: Settings) -> Iterator[Table]:
    builds, races = {}, {}
    for name in with_progress(settings.models, "Compiling"):
        ours = build(LOWERDECK, name, settings.folder)
        peer = build(EXECUTORCH, name, settings.peer_cache or settings.folder)
        workload = Workload.of(name).save(settings.folder / f"{name}.workload")
        builds[name], races[name] = (ours, peer), Race([ours.path, peer.path], workload)

    for threads in sorted({1, os.cpu_count() or 1}):
        results = run_races(races, threads, settings.seconds)
        targets = _SPEED_UP_TARGETS if threads == 1 else {}
        title = f"Latency on {threads} thread{'s' if threads > 1 else ''}"
        yield Table(
            title,
            [latency_row(n, targets.get(n, _SPEED_UP_FLOOR), *pair) for n, pair in results.items()],
        )
    yield Table(
        "Error against eager PyTorch", [_error_row(n, *pair) for n, pair in results.items()]
    )
    yield Table("Compile time", [_compile_row(name, *pair) for name, pair in builds.items()])
    yield Table("Files (ours / ExecuTorch's)", [_file_row(n, *pair) for n, pair in builds.items()])


def _error_row(name: str, ours: Result, peer: Result) -> dict[str, str]:
    return {
        "Model": name,
        "Ours": f"{ours.error:.1e}",
        "ExecuTorch": f"{peer.error:.1e}",
        "Target": at_most(ours.error, TOLERANCE),
    }


def _compile_row(name: str, ours: Build, peer: Build) -> dict[str, str]:
    ratio = peer.compile_seconds / ours.compile_seconds
    return {
        "Model": name,
        "torch.export, s": f"{ours.export_seconds:.2f}",
        "Ours, s": f"{ours.compile_seconds:.3f}",
        "ExecuTorch, s": f"{peer.compile_seconds:.1f}",
        "Ratio": f"{ratio:.0f}",
        "Target": at_least(ratio, _COMPILE_RATIO_TARGET),
    }


def _file_row(name: str, ours: Build, peer: Build) -> dict[str, str]:
    our_cells, peer_cells = _read_file(ours), _read_file(peer)
    return {"Model": name} | {key: f"{our_cells[key]} / {peer_cells[key]}" for key in our_cells}


def _read_file(built: Build) -> dict[str, str]:
    description = describe(built.path)
    assert description
    details = description.details
    return {
        "Delegate calls": str(sum(details["delegate_calls"].values())),
        "Kernel calls": str(sum(details["kernel_calls"].values())),
        "File, MB": megabytes(details["file_bytes"]),
        "Arena, MB": megabytes(details["arena_bytes"]),
    }
