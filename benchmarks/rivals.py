"""Float32 models on one thread, beside other runtimes, an expert's ExecuTorch and the hardware."""

import functools
import statistics
from collections.abc import Mapping
from pathlib import Path

from benchmarks import roofline
from benchmarks.architectures import PUBLISHED
from benchmarks.latency import Comparison, time_files
from benchmarks.processes import in_parallel
from benchmarks.races import (
    DEFAULT,
    EXPERT,
    LITERT,
    ONNX_RUNTIME,
    OPENVINO,
    TUNED,
    Race,
    build_files,
    mean_speed_up,
    over_best,
    run_races,
    speed_up_rows,
)
from benchmarks.suite import Results, Settings, Table, at_least, span

_LEVEL = ("ds_cnn", "resnet8", "mobilenet_v2", "mobilenet_v3_small", "wake_words", "lstm")
TARGETS = {
    **dict.fromkeys((*_LEVEL, "convnext", *PUBLISHED), 0.97),
    **dict.fromkeys(("resnet18", "resnet50", "vit_tiny", "minilm"), 1.1),
}
"""The least speed-up of each tuned file over the better of ONNX Runtime and OpenVINO."""


def run(settings: Settings) -> Results:
    races = run_races(build_files(settings.models, settings), settings)
    beside_peers = _beside_peers(races, "float32 models")
    table, over_expert = _beside_expert_and_hardware(races, settings)
    headline = beside_peers.headline
    if over_expert:
        headline += (
            f" Transformers run {span(over_expert)} times as fast as with ExecuTorch's compiler "
            "after an expert's edits to the model."
        )
    return Results([*beside_peers.tables, table], beside_peers.targets, headline.strip())


def run_published(settings: Settings) -> Results:
    races = run_races(build_files(list(PUBLISHED), settings), settings)
    return _beside_peers(races, "classifiers from torchvision and timm")


def _beside_peers(races: Mapping[str, Race], subject: str) -> Results:
    races = {name: race for name, race in races.items() if TUNED in race}
    if not races:
        return Results([])
    targets = [
        at_least(f"{name}, tuned", over_best(race, TUNED, (ONNX_RUNTIME, OPENVINO))[0], target)
        for name, race in races.items()
        if (target := TARGETS.get(name))
    ]
    for ours in (DEFAULT, TUNED):
        mean = mean_speed_up(races.values(), ours, [ONNX_RUNTIME])
        targets.append(at_least(f"{ours}, over {ONNX_RUNTIME}: mean", mean, 1))
    rows = speed_up_rows(races, (DEFAULT, TUNED))
    table = Table("Speed-ups on 1 thread (default / tuned for this machine)", rows)
    return Results([table], targets, _headline(races, subject))


def _headline(races: Mapping[str, Race], subject: str) -> str:
    default, tuned = (
        [over_best(race, ours)[0] for race in races.values()] for ours in (DEFAULT, TUNED)
    )
    mean = statistics.geometric_mean
    headline = (
        f"Beside the fastest of {ONNX_RUNTIME}, {OPENVINO} and {LITERT} on each, {len(races)} "
        f"{subject} run {span(default)} times as fast (geometric mean {mean(default):.2f}), and "
        f'{span(tuned)} times ({mean(tuned):.2f}) with `tune_for="host"`.'
    )
    losses: dict[str, list[str]] = {}
    for (ratio, peer), name in sorted((over_best(x, TUNED), name) for name, x in races.items()):
        if ratio < min(TARGETS.values()):
            losses.setdefault(peer, []).append(f"{name} ({ratio:.2f})")
    clauses = [f"{peer} on {', '.join(models)}" for peer, models in losses.items()]
    return f"{headline} Tuned, we lose to {', and to '.join(clauses)}." if clauses else headline


def _beside_expert_and_hardware(
    races: Mapping[str, Race], settings: Settings
) -> tuple[Table, list[float]]:
    """Return the table of the default files, and their speed-ups over the expert's."""
    bounds = in_parallel(functools.partial(_demand, settings.folder), list(races), "Counting")
    layers = {name: reading for name, (_, reading) in bounds.items()}
    timings = time_files(
        {"": roofline.peak_layer(settings.folder), **layers}, 1, settings.seconds / 3
    )
    peak_rate = roofline.PEAK_MULTIPLY_ACCUMULATES / timings[""][0].best_seconds
    over_expert = {
        name: race[DEFAULT].speed_up_over(race[EXPERT])
        for name, race in races.items()
        if EXPERT in race
    }
    rows = []
    for name, race in races.items():
        reading = timings[name][0].best_seconds
        bound = max(bounds[name][0] / peak_rate, reading)
        rows.append(
            {
                "Model": name,
                "Lowerdeck, ms": race[DEFAULT].milliseconds,
                "Over an expert's ExecuTorch": f"{over_expert[name]:.2f}" if EXPERT in race else "",
                "Roofline, ms": f"{bound * 1000:.3f}",
                "Bound by": "weights" if bound == reading else "arithmetic",
            }
        )
    title = f"Default files on 1 thread, whose measured peak is {2 * peak_rate / 1e9:.0f} GFLOP/s"
    return Table(title, rows), list(over_expert.values())


def _demand(folder: Path, name: str) -> tuple[int, Comparison]:
    """Return a model's multiply-accumulates, and a layer that only reads as many weights."""
    demand = roofline.demand_of(name)
    reading = roofline.weight_reading_layer(demand.weights, folder / f"{name}-weights")
    return demand.multiply_accumulates, reading
