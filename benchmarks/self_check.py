"""What the compile's own check adds to the time of compiling a sound quantized model."""

import gc
import time

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Row, Settings, Table, at_most
from models import zoo
from models.inputs import ModelAndInputs

ADDED_SHARE_TARGET = 0.5

_CALIBRATION_BATCHES = 8
_ROUNDS = 3
_TINY_LSTM = "tiny_lstm"
_DYNAMIC_MODELS = ("rnnt", "minilm", "llama_50m")


def run(settings: Settings) -> Results:
    jobs = [(_TINY_LSTM, "dynamic-int8")]
    jobs += [(x, "dynamic-int8" if x in _DYNAMIC_MODELS else "int8") for x in settings.models]
    measured = in_parallel(_measure, jobs, "Compiling with and without the check").values()
    table = Table("CPU time of a quantized compile for XNNPACK", [row for row, _ in measured])
    return Results([table], [target for _, target in measured])


def _tiny_lstm() -> ModelAndInputs:
    """Return a model that is quick to compile, and that takes the interpreter many small steps."""
    torch.manual_seed(0)
    return nn.LSTM(16, 16).eval(), lambda: (torch.randn(32, 1, 16),)


def _measure(job: tuple[str, str]) -> tuple[Row, Row]:
    name, scheme = job
    model, make_inputs = _tiny_lstm() if name == _TINY_LSTM else zoo.load(name)
    example = make_inputs()
    batches = [make_inputs() for _ in range(_CALIBRATION_BATCHES)] if scheme == "int8" else None
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for check in (False, True) * _ROUNDS:
        quantize = ld.Quantize(scheme, batches, check=check)
        gc.collect()
        start = time.process_time()
        ld.compile(model, example, "xnnpack", quantize=quantize)
        seconds[check].append(time.process_time() - start)
    unchecked, checked = min(seconds[False]), min(seconds[True])
    label, added = f"{name}, {scheme}", checked / unchecked - 1
    row = {
        "Model": label,
        "Without the check, s": f"{unchecked:.2f}",
        "With it, s": f"{checked:.2f}",
        "Added": f"{added:.0%}",
    }
    return row, at_most(f"{label}: share that the check adds", added, ADDED_SHARE_TARGET)
