"""Float32 models on LiteRT, compiled by Lowerdeck and by litert-torch, on the same interpreter."""

import json
import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn
from torch.utils import _pytree as pytree

import lowerdeck as ld
from benchmarks.peers import load_litert
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_least, at_most, span
from benchmarks.timing import median_ratio, time_interleaved, timed
from lowerdeck.tflite import read_model
from lowerdeck.verification import TOLERANCE, relative_error
from models import zoo

PEER_RELEASE = "0.10.0"
_PEER_SUFFIX = f".litert-torch-{PEER_RELEASE}.tflite"
_ROOT = Path(__file__).parents[1]
_PEER_ENVIRONMENT = _ROOT / ".nox" / "litert-torch"
"""litert-torch needs another release of LiteRT than Lowerdeck's tests do."""

_WITH_STATE = {"baby_llama", "llama_50m"}
"""litert-torch has no state, so it cannot convert these models as they are."""
MODELS = tuple(name for name in zoo.ZOO if name not in _WITH_STATE)

_SPEED_UP_TARGET = 0.97
"""No file should be slower than litert-torch's, within the noise of timing."""
_COMPILE_RATIO_TARGET = 5


@dataclass(frozen=True)
class _Figures:
    """One compiler's figures for one model."""

    compile_seconds: float
    times: Sequence[float]
    error: float
    operators: int


def run(settings: Settings) -> Results:
    names = [name for name in settings.models if name in MODELS]
    if not names:
        return Results([])
    convert_with_peer(names, settings.peer_folder)
    rows, targets, speed_ups, compile_ratios = [], [], [], []
    for name, (ours, peer) in in_fresh_process(_measure_all, names, settings).items():
        speed_up = median_ratio(peer.times, ours.times)
        compile_ratio = peer.compile_seconds / ours.compile_seconds
        rows.append(
            {
                "Model": name,
                "Latency, ms": " / ".join(f"{1e3 * min(x.times):.3g}" for x in (ours, peer)),
                "Speed-up": f"{speed_up:.2f}",
                "Export and compile, s": f"{ours.compile_seconds:.2f} / {peer.compile_seconds:.1f}",
                "Compile speed-up": f"{compile_ratio:.1f}",
                "Operators": f"{ours.operators} / {peer.operators}",
                "Error": f"{ours.error:.1e} / {peer.error:.1e}",
            }
        )
        targets += [
            at_least(f"{name}: speed-up", speed_up, _SPEED_UP_TARGET),
            at_least(f"{name}: compile speed-up", compile_ratio, _COMPILE_RATIO_TARGET),
            at_most(f"{name}: error", ours.error, TOLERANCE),
        ]
        speed_ups.append(speed_up)
        compile_ratios.append(compile_ratio)
    title = (
        f"LiteRT {version('ai-edge-litert')} on 1 thread (Lowerdeck / litert-torch {PEER_RELEASE})"
    )
    headline = (
        f"On LiteRT, {len(names)} float32 models run {span(speed_ups)} times as fast as with "
        f"litert-torch, and compile {span(compile_ratios, '.0f')} times as fast, export included."
    )
    return Results([Table(title, rows)], targets, headline)


def _peer_python() -> Path:
    """Return the interpreter of litert-torch's environment, which is set up on first use."""
    python = _PEER_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        venv.create(_PEER_ENVIRONMENT, with_pip=True, symlinks=True)
    # The same torch and transformers build the same models. Torch goes first, so that pip does not
    # choose a later release for the converter.
    pins = [
        f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers", "pillow")
    ]
    for wanted in (pins[:1], [*pins, f"litert-torch=={PEER_RELEASE}"]):
        command: list[str | Path] = [python, "-m", "pip", "install", "--quiet", *wanted]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, stdout=sys.stderr, check=True)
    return python


def convert_with_peer(names: Sequence[str], folder: Path) -> dict[str, Path]:
    """Return litert-torch's file of each model, after converting those that the folder lacks."""
    paths = {name: folder / (name + _PEER_SUFFIX) for name in names}
    if missing := [name for name in names if not paths[name].with_suffix(".json").exists()]:
        module = ["-m", "benchmarks.litert_peer", str(folder.resolve()), _PEER_SUFFIX, *missing]
        environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
        command = [str(_peer_python()), *module]
        subprocess.run(command, cwd=_ROOT, env=environment, stdout=sys.stderr, check=True)
    return paths


def _measure_all(names: Sequence[str], settings: Settings) -> dict[str, list[_Figures]]:
    # The first timed model must not pay for the compiler's imports.
    toy = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval()
    ld.compile(toy, (torch.ones(1, 2, 4, 4),), "litert")
    return {name: _measure(name, settings) for name in names}


def _measure(name: str, settings: Settings) -> list[_Figures]:
    model, make_inputs = zoo.load(name)
    inputs = make_inputs()
    paths = settings.folder / f"{name}.tflite", settings.peer_folder / (name + _PEER_SUFFIX)
    _, our_seconds = timed(lambda: ld.compile(model, inputs, "litert").save(paths[0]))
    peer_seconds = json.loads(paths[1].with_suffix(".json").read_text())["seconds"]
    expected = pytree.tree_leaves(model(*inputs))
    # An interpreter's place in the order and in memory changes its time by about a percent, so
    # each file is loaded twice, and the order is symmetric.
    loaded = [load_litert(path, 1)(inputs) for path in (*paths, *reversed(paths))]
    samples = time_interleaved(loaded, settings.seconds)
    return [
        _Figures(
            seconds,
            [(a + b) / 2 for a, b in zip(samples[side], samples[-1 - side], strict=True)],
            max(map(relative_error, map(torch.as_tensor, loaded[side]()), expected)),
            sum(read_model(paths[side].read_bytes()).builtin_calls().values()),
        )
        for side, seconds in enumerate((our_seconds, peer_seconds))
    ]
