"""Float32 models on one thread, beside ONNX Runtime, an expert's ExecuTorch, and the hardware."""

import functools
import statistics
from dataclasses import dataclass

from benchmarks import expert, roofline
from benchmarks.builds import build
from benchmarks.flows import LOWERDECK, LOWERDECK_FOR_AVX2, ONNX
from benchmarks.latency import Comparison, time_files
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table, at_least, span
from benchmarks.workloads import saved_workload
from lowerdeck.verification import TOLERANCE

_STATEFUL_MODELS = ("baby_llama", "llama_50m")
"""These models are not compared with ONNX Runtime, since an ONNX file has no state."""

_OVER_ONNX, _TUNED_OVER_ONNX = "Over ONNX Runtime", "Tuned for AVX2, over ONNX Runtime"
_OVER_EXPERT = "Over an expert's ExecuTorch"
# Each pair is timed by itself: a file that follows another on the same runtime finds warm caches.
_PAIRS = {
    _OVER_ONNX: (LOWERDECK, ONNX),
    _TUNED_OVER_ONNX: (LOWERDECK_FOR_AVX2, ONNX),
    _OVER_EXPERT: (LOWERDECK, expert.EXPERT),
}
_PEAK, _WEIGHTS = "peak", "weights"


@dataclass(frozen=True)
class _Model:
    comparisons: dict[str, Comparison]
    """The comparison behind each column of speed-ups, and the one that only reads the weights."""
    multiply_accumulates: int


def run(settings: Settings) -> Results:
    models = in_parallel(functools.partial(_prepare, settings), settings.models, "Compiling")
    comparisons = {("", _PEAK): roofline.peak_layer(settings.folder)}
    for name, model in models.items():
        comparisons |= {(name, key): each for key, each in model.comparisons.items()}
    timings = time_files(comparisons, 1, settings.seconds)
    peak_rate = roofline.PEAK_MULTIPLY_ACCUMULATES / timings["", _PEAK][0].best_seconds

    rows = []
    speed_ups: dict[str, list[float]] = {column: [] for column in _PAIRS}
    for name, model in models.items():
        columns = _columns(name)
        row = {"Model": name, "Lowerdeck, ms": timings[name, columns[0]][0].milliseconds}
        row |= dict.fromkeys(_PAIRS, "")
        for column in columns:
            ours, theirs = timings[name, column]
            assert max(ours.error, theirs.error) <= TOLERANCE, f"a file of {name} is wrong"
            speed_ups[column].append(ours.speed_up_over(theirs))
            row[column] = f"{speed_ups[column][-1]:.2f}"
        reading = timings[name, _WEIGHTS][0].best_seconds
        bound = max(model.multiply_accumulates / peak_rate, reading)
        row["Roofline, ms"] = f"{bound * 1000:.3f}"
        row["Bound by"] = "weights" if bound == reading else "arithmetic"
        rows.append(row)

    means = {column: statistics.geometric_mean(each) for column, each in speed_ups.items() if each}
    rows.append({"Model": "geometric mean", **{key: f"{mean:.2f}" for key, mean in means.items()}})
    title = f"Speed-ups on 1 thread, whose measured peak is {2 * peak_rate / 1e9:.0f} GFLOP/s"
    targets = [at_least(f"{x}: mean", mean, 1) for x, mean in means.items() if x != _OVER_EXPERT]
    return Results([Table(title, rows)], targets, _headline(speed_ups))


def _prepare(settings: Settings, name: str) -> _Model:
    workload, demand = saved_workload(name, settings.folder), roofline.demand_of(name)
    stem = settings.folder / f"{name}-weights"
    comparisons = {_WEIGHTS: roofline.weight_reading_layer(demand.weights, stem)}
    for column in _columns(name):
        ours, theirs = _PAIRS[column]
        builds = build(ours, name, settings.folder), build(theirs, name, settings.peer_folder)
        files = [each.path for each in builds]
        comparisons[column] = Comparison(files, workload, expert.load_operators)
    return _Model(comparisons, demand.multiply_accumulates)


def _columns(name: str) -> list[str]:
    beside_onnx = [] if name in _STATEFUL_MODELS else [_OVER_ONNX, _TUNED_OVER_ONNX]
    return [*beside_onnx, _OVER_EXPERT] if name in expert.MODELS else beside_onnx


def _headline(speed_ups: dict[str, list[float]]) -> str:
    sentences = {
        _OVER_ONNX: "Float32 models run {} times as fast as on ONNX Runtime.",
        _OVER_EXPERT: "Transformers run {} times as fast as with ExecuTorch's compiler after an "
        "expert's edits to the model.",
    }
    return " ".join(
        sentence.format(span(speed_ups[column]))
        for column, sentence in sentences.items()
        if speed_ups[column]
    )
