"""Instructions of one inference on Arm cores, counted under QEMU. These are counts, not times."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import lowerdeck as ld
from benchmarks.builds import build
from benchmarks.flows import EXECUTORCH
from benchmarks.processes import in_parallel
from benchmarks.quantized_flows import calibration_batches, quantized_flows
from benchmarks.suite import Results, Settings, Table, at_least, at_most
from models import zoo
from models.llama import Llama, decode_step
from phone.counting import DOT_PRODUCT, I8MM, Core, Count, CountingPhone

PAGE_MODELS = ("ds_cnn", "resnet8", "wake_words", "autoencoder", "rnnt", "resnet18")
_RATIO_TARGET = 1.02
"""The most instructions that a file may take, over those of ExecuTorch's."""
_CORES = (DOT_PRODUCT, I8MM)
_FLOAT = "float32"
_DYNAMICALLY_QUANTIZED = ("rnnt", "baby_llama", "minilm", "llama_50m")
_TUNINGS = {"default": {}, "tuned": {"tune_for": "arm"}}

_Job = tuple[str, str]
"""A zoo model and a scheme."""


def run(settings: Settings) -> Results:
    jobs = [(name, scheme) for name in settings.models for scheme in _schemes_of(name)]
    counted = in_parallel(functools.partial(_count_files, settings), jobs, "Counting")
    rows, targets = [], []
    for (name, scheme), by_core in counted.items():
        row = {"Model": f"{name}, {scheme}"}
        for core, (*ours, peer) in by_core.items():
            millions = (f"{count.instructions / 1e6:.4g}" for count in (*ours, peer))
            row[core.name] = " / ".join(millions)
            for tuning, count in zip(_TUNINGS, ours, strict=True):
                label = f"{name}, {scheme}, {tuning}, {core.name}"
                ratio = count.instructions / peer.instructions
                targets.append(
                    at_most(f"{label}: instructions over ExecuTorch's", ratio, _RATIO_TARGET)
                )
                if scheme != _FLOAT:
                    products = count.dot_products + count.matrix_products
                    targets.append(at_least(f"{label}: dot and i8mm products", products, 1))
        rows.append(row)
    title = "Millions of instructions a call, not times (default / tuned for Arm / ExecuTorch)"
    return Results([Table(title, rows)], targets)


def _schemes_of(name: str) -> list[str]:
    return [_FLOAT, "int8", *(["dynamic-int8"] if name in _DYNAMICALLY_QUANTIZED else [])]


def _count_files(settings: Settings, job: _Job) -> dict[Core, list[Count]]:
    """Count Lowerdeck's file with each of the tunings, and then ExecuTorch's, on each core."""
    name, scheme = job
    model, make_inputs = zoo.load(name)
    inputs: Sequence[Tensor] = make_inputs()
    if isinstance(model, Llama):
        inputs = decode_step(model.config, model.config.context // 2)
    exported = torch.export.export(model, tuple(inputs))
    quantize, peer = None, EXECUTORCH
    if scheme != _FLOAT:
        batches = calibration_batches(make_inputs)
        quantize, peer = ld.Quantize(scheme, batches), quantized_flows(scheme, batches)[1]
    files: list[Path] = []
    for tuning, options in _TUNINGS.items():
        files.append(settings.folder / f"{name}.{scheme}.{tuning}.pte")
        ld.compile(exported, target="xnnpack", quantize=quantize, options=options).save(files[-1])
    files.append(build(peer, name, settings.peer_folder).path)
    counts = {}
    for core in _CORES:
        with CountingPhone(core) as phone:
            counts[core] = [phone.count(file, inputs) for file in files]
    return counts
