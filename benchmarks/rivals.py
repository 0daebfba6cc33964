"""Float32 models on one thread, beside other runtimes, an expert's ExecuTorch and the hardware."""

import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import expert, litert, peers, roofline
from benchmarks.architectures import PUBLISHED
from benchmarks.builds import build
from benchmarks.flows import LOWERDECK, ONNX, tuned_for_host
from benchmarks.latency import Comparison, Loader, Timing, time_files
from benchmarks.processes import in_fresh_process, in_parallel
from benchmarks.suite import Results, Row, Settings, Table, at_least, span
from benchmarks.workloads import saved_workload
from lowerdeck.verification import TOLERANCE

PAGE_TUNE_SECONDS = 12.0
TUNE_SECONDS = 60.0

_DEFAULT, _TUNED, _EXPERT = "default", "tuned", "expert"
ONNX_RUNTIME, OPENVINO, _LITERT = "ONNX Runtime", "OpenVINO", "LiteRT"
_PEERS: dict[str, Loader] = {
    ONNX_RUNTIME: peers.load_onnx_runtime,
    OPENVINO: peers.load_openvino,
    _LITERT: peers.load_litert,
}
_STATEFUL_MODELS = ("baby_llama", "llama_50m")
"""The peers cannot run these models as they are, since their files have no state."""

_LEVEL = ("ds_cnn", "resnet8", "mobilenet_v2", "mobilenet_v3_small", "wake_words", "lstm")
TARGETS = {
    **dict.fromkeys((*_LEVEL, "convnext", *PUBLISHED), 0.97),
    **dict.fromkeys(("resnet18", "resnet50", "vit_tiny", "minilm"), 1.1),
}
"""The least speed-up of each tuned file over the better of ONNX Runtime and OpenVINO."""

_Race = Mapping[str, Timing]
"""The timing of each of one model's files, by contestant."""


def run(settings: Settings, tune_seconds: float = TUNE_SECONDS) -> Results:
    races = _race(settings.models, settings, tune_seconds)
    beside_peers = _beside_peers(races, "float32 models")
    table, over_expert = _beside_expert_and_hardware(races, settings)
    headline = beside_peers.headline
    if over_expert:
        headline += (
            f" Transformers run {span(over_expert)} times as fast as with ExecuTorch's compiler "
            "after an expert's edits to the model."
        )
    return Results([*beside_peers.tables, table], beside_peers.targets, headline.strip())


def run_published(settings: Settings, tune_seconds: float = TUNE_SECONDS) -> Results:
    races = _race(list(PUBLISHED), settings, tune_seconds)
    return _beside_peers(races, "classifiers from torchvision and timm")


def _race(names: Sequence[str], settings: Settings, tune_seconds: float) -> Mapping[str, _Race]:
    """Build every contestant's file of each model, and time each model's files in turns."""
    stateless = [name for name in names if name not in _STATEFUL_MODELS]
    with ThreadPoolExecutor(1) as beside:
        converted = beside.submit(litert.convert_with_peer, stateless, settings.peer_folder)
        files = in_parallel(functools.partial(_build_untimed, settings), names, "Compiling")
    for name, path in converted.result().items():
        files[name][_LITERT] = path
    for name, path in in_fresh_process(tune, stateless, settings.folder, tune_seconds).items():
        files[name][_TUNED] = path
    comparisons = {
        name: Comparison(
            list(paths.values()),
            saved_workload(name, settings.folder),
            expert.load_operators,
            {position: _PEERS[key] for position, key in enumerate(paths) if key in _PEERS},
        )
        for name, paths in files.items()
    }
    timings = time_files(comparisons, 1, 2 * settings.seconds)
    races = {name: dict(zip(files[name], each, strict=True)) for name, each in timings.items()}
    for name, race in races.items():
        for key, timing in race.items():
            assert timing.error <= TOLERANCE, f"the {key} file of {name} is wrong"
    return races


def _build_untimed(settings: Settings, name: str) -> dict[str, Path]:
    saved_workload(name, settings.folder)
    files = {_DEFAULT: build(LOWERDECK, name, settings.folder).path}
    if name not in _STATEFUL_MODELS:
        files[ONNX_RUNTIME] = files[OPENVINO] = build(ONNX, name, settings.peer_folder).path
    if name in expert.MODELS:
        files[_EXPERT] = build(expert.EXPERT, name, settings.peer_folder).path
    return files


def tune(names: Iterable[str], folder: Path, seconds: float) -> dict[str, Path]:
    """Compile the models for this machine, one after another, unless the folder has them."""
    return {name: build(tuned_for_host(seconds), name, folder).path for name in names}


def _over_best(race: _Race, ours: str, among: Iterable[str] = _PEERS) -> tuple[float, str]:
    """Return the speed-up of one of our files over the fastest of some peers, and that peer."""
    return min((race[ours].speed_up_over(race[peer]), peer) for peer in among)


def _beside_peers(races: Mapping[str, _Race], subject: str) -> Results:
    races = {name: race for name, race in races.items() if _TUNED in race}
    if not races:
        return Results([])
    columns = {
        ours: {
            **{
                f"Over {peer}": [race[ours].speed_up_over(race[peer]) for race in races.values()]
                for peer in _PEERS
            },
            "Over the best": [_over_best(race, ours)[0] for race in races.values()],
        }
        for ours in (_DEFAULT, _TUNED)
    }
    pairs = {title: (each, columns[_TUNED][title]) for title, each in columns[_DEFAULT].items()}
    rows: list[Row] = [
        {
            "Model": name,
            "Lowerdeck, ms": f"{race[_DEFAULT].milliseconds} / {race[_TUNED].milliseconds}",
            **{title: f"{a[index]:.2f} / {b[index]:.2f}" for title, (a, b) in pairs.items()},
            "Best peer": _over_best(race, _TUNED)[1],
        }
        for index, (name, race) in enumerate(races.items())
    ]
    mean = statistics.geometric_mean
    means = {title: f"{mean(a):.2f} / {mean(b):.2f}" for title, (a, b) in pairs.items()}
    rows.append({"Model": "geometric mean", **means})
    targets = [
        at_least(f"{name}, tuned", _over_best(race, _TUNED, (ONNX_RUNTIME, OPENVINO))[0], target)
        for name, race in races.items()
        if (target := TARGETS.get(name))
    ]
    for ours, each in columns.items():
        figure = f"{ours}, over {ONNX_RUNTIME}: mean"
        targets.append(at_least(figure, mean(each[f"Over {ONNX_RUNTIME}"]), 1))
    table = Table("Speed-ups on 1 thread (default / tuned for this machine)", rows)
    return Results([table], targets, _headline(races, subject))


def _headline(races: Mapping[str, _Race], subject: str) -> str:
    default, tuned = (
        [_over_best(race, ours)[0] for race in races.values()] for ours in (_DEFAULT, _TUNED)
    )
    mean = statistics.geometric_mean
    headline = (
        f"Beside the fastest of {ONNX_RUNTIME}, {OPENVINO} and {_LITERT} on each, {len(races)} "
        f"{subject} run {span(default)} times as fast (geometric mean {mean(default):.2f}), and "
        f'{span(tuned)} times ({mean(tuned):.2f}) with `tune_for="host"`.'
    )
    losses: dict[str, list[str]] = {}
    for (ratio, peer), name in sorted((_over_best(x, _TUNED), name) for name, x in races.items()):
        if ratio < min(TARGETS.values()):
            losses.setdefault(peer, []).append(f"{name} ({ratio:.2f})")
    clauses = [f"{peer} on {', '.join(models)}" for peer, models in losses.items()]
    return f"{headline} Tuned, we lose to {', and to '.join(clauses)}." if clauses else headline


def _beside_expert_and_hardware(
    races: Mapping[str, _Race], settings: Settings
) -> tuple[Table, list[float]]:
    """Return the table of the default files, and their speed-ups over the expert's."""
    bounds = in_parallel(functools.partial(_demand, settings.folder), list(races), "Counting")
    layers = {name: reading for name, (_, reading) in bounds.items()}
    timings = time_files(
        {"": roofline.peak_layer(settings.folder), **layers}, 1, settings.seconds / 3
    )
    peak_rate = roofline.PEAK_MULTIPLY_ACCUMULATES / timings[""][0].best_seconds
    over_expert = {
        name: race[_DEFAULT].speed_up_over(race[_EXPERT])
        for name, race in races.items()
        if _EXPERT in race
    }
    rows = []
    for name, race in races.items():
        reading = timings[name][0].best_seconds
        bound = max(bounds[name][0] / peak_rate, reading)
        rows.append(
            {
                "Model": name,
                "Lowerdeck, ms": race[_DEFAULT].milliseconds,
                "Over an expert's ExecuTorch": f"{over_expert[name]:.2f}"
                if _EXPERT in race
                else "",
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
