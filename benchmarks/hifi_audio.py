"""What audio front ends and a streaming step cost on HiFi, in constants and in arithmetic."""

from typing import Any

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.suite import Results, Row, Table, at_most
from models import audio

_MOST_CONSTANT_BYTES = 16_000
_MOST_MACS_PER_FRAME = 8_000
"""For 512 points. A product with the transform's matrix takes 263,168."""
_SAMPLES, _FRAMES = 16_000, 101
_CHANNELS, _LAYERS, _CALIBRATION_STEPS = 32, 6, 80


def run() -> Results:
    torch.manual_seed(0)
    parts = _front_ends(), _streaming_steps()
    tables = [table for each in parts for table in each.tables]
    return Results(tables, [target for each in parts for target in each.targets])


def _measure(
    model: nn.Module, calls: list[tuple[torch.Tensor]], scheme: str | None, io: Any
) -> tuple[int, int, Row]:
    """Return a model's bytes of constants, its multiply-accumulates, and its cells in a table."""
    quantize = ld.Quantize(scheme, calls, io=io) if scheme else None
    program = ld.compile(model.eval(), calls[0], "hifi4", quantize=quantize)
    report, memory = program.report, program.report.memory
    macs = report.to_dict()["estimate"]["macs"]
    cells = {
        "Types": f"{scheme}, {io} I/O" if scheme else "float",
        "Constants, bytes": f"{memory.constant_bytes:,}",
        "Arena, bytes": f"{memory.arena_bytes:,}",
        "Multiply-accumulates": f"{macs:,}",
        "Kernel calls": str(sum(report.kernel_calls.values())),
    }
    return memory.constant_bytes, macs, cells


def _front_ends() -> Results:
    models = {
        "stft, 512": (audio.Stft(512), 1),
        "log-mel, 512": (audio.LogMel(512), 1),
        "log-mel, 400": (audio.LogMel(400), 1),
        "stft and istft, 512": (audio.SpectralGate(512), 2),
    }
    calls, rows, targets = [(torch.randn(1, _SAMPLES) / 8,)], [], []
    for name, (model, transforms) in models.items():
        for scheme, io in ((None, None), ("int16x8", "int16")):
            constants, macs, cells = _measure(model, calls, scheme, io)
            rows.append({"Model": name, **cells})
            figure, each = f"{name}, {io or 'float'}", macs / _FRAMES / transforms
            targets += [
                at_most(f"{figure}: constants", constants, _MOST_CONSTANT_BYTES),
                at_most(f"{figure}: MACs per transform", each, _MOST_MACS_PER_FRAME),
            ]
    return Results([Table("Front ends, on one second of 16 kHz audio", rows)], targets)


def _streaming_steps() -> Results:
    rows, targets = [], []
    for name, frames, groups in (
        ("dense, 1 frame", 1, 1),
        ("dense, 3 frames", 3, 1),
        ("depthwise, 1 frame", 1, _CHANNELS),
    ):
        calls = [(torch.randn(1, _CHANNELS, frames),) for _ in range(_CALIBRATION_STEPS)]
        model = audio.streaming_tcn(_CHANNELS, _LAYERS, groups)
        needed = frames * sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Conv1d))
        _, macs, cells = _measure(model, calls, "int8", "int8")
        rows.append({"Step": name, **cells, "Outputs computed / kept": f"{macs / needed:.2f}"})
        targets.append(at_most(f"streaming, {name}: outputs computed / kept", macs / needed, 1))
    title = (
        f"A streaming step of {_LAYERS} convolutions, with dilations of 1 to {2 ** (_LAYERS - 1)}"
    )
    return Results([Table(title, rows)], targets)
