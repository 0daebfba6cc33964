"""How compile time grows with a model's depth."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.flows import LOWERDECK
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings, Table, at_most
from benchmarks.timing import timed
from models.conv_blocks import inverted_residual
from models.inputs import ModelAndInputs, floats
from models.llama import BABY_LLAMA, llama

_SHALLOW, _DEEP = 8, 80
_GROWTH_TARGET = 12
_REPEATS = 5


def _mobilenet_blocks(depth: int) -> ModelAndInputs:
    blocks = (inverted_residual(16, 64, 16, 3, 1, nn.Hardswish, True) for _ in range(depth))
    return nn.Sequential(*blocks), floats((1, 16, 14, 14))


def _encoder_layers(depth: int) -> ModelAndInputs:
    layers = (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(depth))
    return nn.Sequential(*layers), floats((1, 16, 64))


def _llama_layers(depth: int) -> ModelAndInputs:
    return llama(dataclasses.replace(BABY_LLAMA, depth=depth))


_FAMILIES: dict[str, Callable[[int], ModelAndInputs]] = {
    "MobileNetV3 block": _mobilenet_blocks,
    "Transformer encoder": _encoder_layers,
    "Llama decoder with cache": _llama_layers,
}


def run(settings: Settings) -> Results:
    times = in_parallel(functools.partial(_compile_seconds, settings), list(_FAMILIES), "Scaling")
    rows, targets = [], []
    for family, (shallow, deep) in times.items():
        rows.append(
            {
                "Layer": family,
                f"{_SHALLOW} layers, s": f"{shallow:.2f}",
                f"{_DEEP} layers, s": f"{deep:.2f}",
                "Growth": f"{deep / shallow:.1f}",
            }
        )
        targets.append(at_most(f"{family}: growth", deep / shallow, _GROWTH_TARGET))
    return Results([Table("Compile time for XNNPACK at ten times the layers", rows)], targets)


def _compile_seconds(settings: Settings, family: str) -> list[float]:
    """Return the best time at each depth. The depths take turns, as a machine's speed drifts."""
    path = settings.folder / f"{family}.pte"
    stacks = [_FAMILIES[family](depth) for depth in (_SHALLOW, _DEEP)]
    programs = [torch.export.export(model.eval(), make_inputs()) for model, make_inputs in stacks]
    rounds = [
        [timed(functools.partial(LOWERDECK.write, program, path))[1] for program in programs]
        for _ in range(_REPEATS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]
