"""How much memory it takes to compile a large model, and to load and run it."""

import gc
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.builds import build
from benchmarks.flows import EXECUTORCH, LOWERDECK
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_most, megabytes
from models import zoo

MODELS = ("llama_50m", "minilm", "whisper_encoder")
_COMPILE_GROWTH_TARGETS = {"llama_50m": 1.5, "minilm": 1.5}
"""The limit on the memory that compiling takes, as a multiple of the weights' size."""
_RUN_RATIO_TARGETS = {"whisper_encoder": 0.333}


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
    return Results([Table("Growth of peak resident memory, MB", rows)], targets)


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
