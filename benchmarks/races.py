"""Builds each model's files for Lowerdeck and for other runtimes, and times them in turns."""

import functools
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import expert, litert, peers
from benchmarks.builds import build
from benchmarks.flows import FOR_HOST, LOWERDECK, ONNX
from benchmarks.latency import Comparison, Loader, Timing, time_files
from benchmarks.processes import in_fresh_process, in_parallel
from benchmarks.suite import Row, Settings
from benchmarks.workloads import saved_workload
from lowerdeck.verification import TOLERANCE

DEFAULT, TUNED, EXPERT = "default", "tuned", "expert"
ONNX_RUNTIME, OPENVINO, LITERT = "ONNX Runtime", "OpenVINO", "LiteRT"
PEERS: dict[str, Loader] = {
    ONNX_RUNTIME: peers.load_onnx_runtime,
    OPENVINO: peers.load_openvino,
    LITERT: peers.load_litert,
}
_STATEFUL_MODELS = ("baby_llama", "llama_50m")
"""The peers cannot run these models as they are, since their files have no state."""

Files = dict[str, dict[str, Path]]
"""The files of each model, by contestant."""
Race = Mapping[str, Timing]
"""The timing of each of one model's files, by contestant."""


def stateless(names: Iterable[str]) -> list[str]:
    """Return the models that the other runtimes can run."""
    return [name for name in names if name not in _STATEFUL_MODELS]


def build_files(names: Sequence[str], settings: Settings) -> Files:
    """Build the files that do not depend on this machine: the default one, and the peers'."""
    with ThreadPoolExecutor(1) as beside:
        converted = beside.submit(litert.convert_with_peer, stateless(names), settings.peer_folder)
        files = in_parallel(functools.partial(_build_model, settings), names, "Compiling")
    for name, path in converted.result().items():
        files[name][LITERT] = path
    return files


def _build_model(settings: Settings, name: str) -> dict[str, Path]:
    saved_workload(name, settings.folder)
    files = {DEFAULT: build(LOWERDECK, name, settings.folder).path}
    if name not in _STATEFUL_MODELS:
        files[ONNX_RUNTIME] = files[OPENVINO] = build(ONNX, name, settings.peer_folder).path
    if name in expert.MODELS:
        files[EXPERT] = build(expert.EXPERT, name, settings.peer_folder).path
    return files


def tune(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """Compile the models for this machine, one after another, unless the folder has them."""
    return {name: build(FOR_HOST, name, folder).path for name in names}


def run_races(files: Files, settings: Settings) -> Mapping[str, Race]:
    """Add a tuned file of each model that the peers run, and time each model's files in turns."""
    for name, path in in_fresh_process(tune, stateless(files), settings.folder).items():
        files[name][TUNED] = path
    comparisons = {
        name: Comparison(
            list(paths.values()),
            saved_workload(name, settings.folder),
            expert.load_operators,
            {position: PEERS[key] for position, key in enumerate(paths) if key in PEERS},
        )
        for name, paths in files.items()
    }
    timings = time_files(comparisons, 1, 2 * settings.seconds)
    races = {name: dict(zip(files[name], each, strict=True)) for name, each in timings.items()}
    for name, each in races.items():
        for key, timing in each.items():
            assert timing.error <= TOLERANCE, f"the {key} file of {name} is wrong"
    return races


def over_best(race: Race, ours: str, among: Iterable[str] = PEERS) -> tuple[float, str]:
    """Return the speed-up of one of our files over the fastest of some peers, and that peer."""
    return min((race[ours].speed_up_over(race[peer]), peer) for peer in among)


def speed_up_rows(races: Mapping[str, Race], ours: Sequence[str]) -> list[Row]:
    """Return a row for each model, and one of means. A cell has a figure for each of our files."""
    columns = {f"Over {peer}": [peer] for peer in PEERS} | {"Over the best": list(PEERS)}

    def cells(races: Collection[Race]) -> dict[str, str]:
        return {
            title: " / ".join(f"{mean_speed_up(races, each, among):.2f}" for each in ours)
            for title, among in columns.items()
        }

    rows: list[Row] = [
        {
            "Model": name,
            "Lowerdeck, ms": " / ".join(race[each].milliseconds for each in ours),
            **cells([race]),
            "Best peer": over_best(race, ours[-1])[1],
        }
        for name, race in races.items()
    ]
    return [*rows, {"Model": "geometric mean", **cells(races.values())}]


def mean_speed_up(races: Iterable[Race], ours: str, among: Collection[str] = PEERS) -> float:
    """Return the geometric mean of the speed-ups over the fastest of some peers on each model."""
    return statistics.geometric_mean(over_best(race, ours, among)[0] for race in races)
