"""How much memory it takes to compile a large model, and to load and run it."""

import gc
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.builds import build
from benchmarks.flows import EXECUTORCH, LOWERDECK
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_most, megabytes
from models import zoo
from models.inputs import ModelAndInputs

MODELS = ("llama_50m", "minilm", "whisper_encoder")
_COMPILE_GROWTH_TARGETS = {"llama_50m": 1.5, "minilm": 1.5}
"""The limit on the memory that compiling takes, as a multiple of the weights' size."""
_RUN_RATIO_TARGETS = {"whisper_encoder": 0.333}
_HIFI_GROWTH_TARGET = 2.0
_HIFI_SCHEMES = (None, "int8", "int16x8")
_CALIBRATION_BATCHES = 8


def run(settings: Settings) -> Results:
    if sys.platform != "linux":
        raise OSError("Peak memory can be measured on Linux only.")
    rows, targets = [], []
    for name in (name for name in settings.models if name in MODELS):
        model, make_inputs = zoo.load(name)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        inputs = [x.numpy() for x in make_inputs()]
        compiling = in_fresh_process(_growth_when_compiling, name, settings.folder / "large.pte")
        ours, peer = (
            in_fresh_process(_growth_when_running, build(flow, name, folder).path, inputs)
            for flow, folder in ((LOWERDECK, settings.folder), (EXECUTORCH, settings.peer_folder))
        )
        rows.append(
            {
                "Model": name,
                "Weights": megabytes(weights),
                "To compile": megabytes(compiling),
                "To run (Lowerdeck / ExecuTorch)": f"{megabytes(ours)} / {megabytes(peer)}",
            }
        )
        if limit := _COMPILE_GROWTH_TARGETS.get(name):
            targets.append(at_most(f"{name}: to compile, over weights", compiling / weights, limit))
        if limit := _RUN_RATIO_TARGETS.get(name):
            targets.append(at_most(f"{name}: to run, over ExecuTorch's", ours / peer, limit))
    hifi = _on_hifi(settings.folder / "large.hifi")
    tables = [Table("Growth of peak resident memory, MB", rows), *hifi.tables]
    return Results(tables, [*targets, *hifi.targets])


def _linear_layers() -> ModelAndInputs:
    return _stack(lambda: [nn.Linear(1024, 1024), nn.ReLU()], 30, (1, 1024))


def _one_linear_layer() -> ModelAndInputs:
    return _stack(lambda: [nn.Linear(5600, 5600)], 1, (1, 5600))


def _convolutions() -> ModelAndInputs:
    def block() -> list[nn.Module]:
        return [nn.Conv2d(512, 512, 3, padding=1), nn.BatchNorm2d(512), nn.ReLU()]

    return _stack(block, 13, (1, 512, 4, 4))


def _stack(
    block: Callable[[], list[nn.Module]], count: int, shape: tuple[int, ...]
) -> ModelAndInputs:
    """Repeat a block of layers, with weights that keep the signal's size."""
    model = nn.Sequential(*(layer for _ in range(count) for layer in block()))
    for weight in (each for each in model.parameters() if each.dim() > 1):
        nn.init.kaiming_normal_(weight)
    return model.eval(), lambda: (torch.randn(shape),)


_HIFI_MODELS = {
    "30 linear layers": _linear_layers,
    "One linear layer": _one_linear_layer,
    "13 convolutions with batch norms": _convolutions,
}


def _on_hifi(path: Path) -> Results:
    rows, targets = [], []
    for name in _HIFI_MODELS:
        row = {"Model": name}
        for scheme in _HIFI_SCHEMES:
            weights, growth = in_fresh_process(_growth_on_hifi, name, scheme, path)
            label = scheme or "float32"
            row |= {"Weights": megabytes(weights), label: megabytes(growth)}
            title = f"{name}: to compile for HiFi in {label}, over weights"
            targets.append(at_most(title, growth / weights, _HIFI_GROWTH_TARGET))
        rows.append(row)
    return Results([Table("To compile and save for HiFi, MB", rows)], targets)


def _growth_on_hifi(name: str, scheme: str | None, path: Path) -> tuple[int, int]:
    """Return the size of a model's weights, and the memory that compiling and saving it adds."""
    torch.manual_seed(0)
    model, make_inputs = _HIFI_MODELS[name]()
    batches = [make_inputs() for _ in range(_CALIBRATION_BATCHES)]
    quantize = ld.Quantize(scheme, calibration=batches) if scheme else None
    exported = torch.export.export(model, batches[0])
    gc.collect()
    before = _reset_peak()
    ld.compile(exported, target="hifi4", quantize=quantize).save(path)
    growth = _peak_resident_bytes() - before
    shutil.rmtree(path)
    return sum(parameter.nbytes for parameter in model.parameters()), growth


def _growth_when_running(path: Path, inputs: list[Any]) -> int:
    from executorch.extension.pybindings import portable_lib

    before = _reset_peak()
    program = portable_lib._load_program(str(path))
    program.load_method("forward")(list(map(torch.from_numpy, inputs)))
    return _peak_resident_bytes() - before


def _growth_when_compiling(name: str, path: Path) -> int:
    model, make_inputs = zoo.load(name)
    exported = torch.export.export(model, make_inputs())
    gc.collect()
    before = _reset_peak()
    LOWERDECK.write(exported, path)
    return _peak_resident_bytes() - before


def _reset_peak() -> int:
    """Lower the kernel's high-water mark to what is resident now, and return it. See proc(5)."""
    Path("/proc/self/clear_refs").write_text("5")
    return _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].removesuffix("kB")) * 1024
