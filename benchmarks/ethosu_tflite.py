"""Ethos-U by Lowerdeck's own route, and by the usual one: a `.tflite` given to Vela's command."""

import csv
import functools
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.int8_tasks import Figures, Pair, PeerOutcome, Task
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table, at_most, span
from models import feedforward, zoo
from models.inputs import ModelAndInputs

_SYSTEMS = {
    "ethos-u55-128": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65-256": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "ethos-u85-256": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
}
"""The system configuration and the memory mode that both routes compile for."""
_SOFTMAX = "softmax of 12 classes"
_SOFTMAX_CYCLES_TARGET = 7000
_CONFIDENCE = 30
_KILOBYTE = 1024


def _with_softmax(build: Callable[[], ModelAndInputs]) -> Callable[[], ModelAndInputs]:
    def classifier() -> ModelAndInputs:
        model, make_inputs = build()
        # A trained classifier is confident. For probabilities that are all small, `tflite-micro`
        # writes a softmax in 16 bits, which no usual file has.
        *_, last_weight, _ = model.parameters()
        last_weight.data *= _CONFIDENCE
        return nn.Sequential(model, nn.Softmax(1)), make_inputs

    return classifier


_MODELS: dict[str, Callable[[], ModelAndInputs]] = {
    "keyword spotting": _with_softmax(feedforward.ds_cnn),
    "visual wake words": _with_softmax(feedforward.wake_words),
    "ResNet-8": _with_softmax(feedforward.resnet8),
    "streaming wake word": _with_softmax(feedforward.streaming_wake_word),
    "anomaly detection": feedforward.autoencoder,
    _SOFTMAX: lambda: (nn.Softmax(1), lambda: (torch.randn(1, 12) * 4,)),
}


def run(settings: Settings) -> Results:
    jobs = [(name, target) for name in _MODELS for target in _SYSTEMS]
    pairs = in_parallel(functools.partial(_measure, settings), jobs, "Compiling by both routes")
    rows, targets, ratios = [], [], []
    for (name, target), pair in pairs.items():
        rows.append(
            {
                "Model": name,
                "NPU": target,
                "NPU cycles": pair.cell("cycles"),
                "NPU's SRAM, bytes": pair.cell("sram"),
                "File, bytes": pair.cell("file"),
            }
        )
        label, cycles = f"{name} on {target}: cycles", pair.ours["cycles"]
        if name == _SOFTMAX:
            targets.append(at_most(label, cycles, _SOFTMAX_CYCLES_TARGET))
        else:
            ratios.append(cycles / pair.peer.figures["cycles"])
            targets.append(at_most(f"{label} over the .tflite's", ratios[-1], 1))
    headline = (
        f"MLPerf Tiny's networks take {span(ratios)} of the cycles that Vela's command makes of "
        "their `.tflite` files."
    )
    table = Table("Ethos-U in int8 (Lowerdeck / a .tflite under Vela's command)", rows)
    return Results([table], targets, headline)


def _measure(settings: Settings, job: tuple[str, str]) -> Pair:
    name, target = job
    model, make_inputs = zoo.build(_MODELS[name])
    task = Task.of(model, lambda: tuple(map(_channels_last, make_inputs())))
    exported, quantize = task.export(), ld.Quantize("int8", task.calibration, io="int8")
    system_config, memory_mode = _SYSTEMS[target]
    options = {"system_config": system_config, "memory_mode": memory_mode}
    program = ld.compile(exported, target=target, quantize=quantize, options=options)
    path = settings.folder / f"{name}.{target}" / "model.tflite"
    path.parent.mkdir()
    program.save(path.parent / "model.pte")
    estimate = program.report.to_dict()["estimate"]
    ours = {
        "cycles": estimate["npu_cycles"],
        "sram": estimate["npu_fast_scratch_bytes"] or estimate["npu_scratch_bytes"],
        "file": (path.parent / "model.pte").stat().st_size,
    }
    ld.compile(exported, target="tflite-micro", quantize=quantize).save(path)
    return Pair(ours, PeerOutcome(_by_vela_command(path, target)))


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x


def _by_vela_command(path: Path, target: str) -> Figures:
    """Compile a `.tflite` with Vela's default options, and return the figures of its summary."""
    system_config, memory_mode = _SYSTEMS[target]
    options = {
        "accelerator-config": target,
        "config": "Arm/vela.ini",
        "system-config": system_config,
        "memory-mode": memory_mode,
        "output-dir": path.parent,
    }
    command = [sys.executable, "-m", "ethosu.vela", str(path)]
    command += [f"--{option}={value}" for option, value in options.items()]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # The estimate leaves out whatever stays on the CPU.
    assert re.search(r"CPU operators = 0\b", printed), printed
    (summary_path,) = path.parent.glob("*_summary_*.csv")
    (summary,) = csv.DictReader(summary_path.read_text().splitlines())
    return {
        "cycles": round(float(summary["cycles_total"])),
        "sram": round(float(summary["sram_memory_used"]) * _KILOBYTE),
        "file": path.with_stem(f"{path.stem}_vela").stat().st_size,
    }
