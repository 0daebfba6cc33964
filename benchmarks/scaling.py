"""How compile time grows with a model's depth, and with the steps of an unrolled layer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import lowerdeck as ld
from benchmarks.flows import LOWERDECK
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Settings, Table, at_most, with_progress
from benchmarks.timing import cpu_seconds
from models.conv_blocks import inverted_residual
from models.inputs import ModelAndInputs, floats
from models.llama import BABY_LLAMA, llama

_SHALLOW, _DEEP = 8, 80
_GROWTH_TARGET = 12
_REPEATS = 5

_STEPS = 50, 150, 600
_STEP_GROWTH_TARGET = 1.5
"""Of the time for one step, from the shortest sequence to the longest."""
_UNROLLED = (
    (nn.LSTM, "ethos-u85-256"),
    (nn.LSTM, "ethos-u55-128"),
    (nn.LSTM, "ethos-u65-256"),
    (nn.GRU, "ethos-u85-256"),
)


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


def run(settings: Settings) -> Iterator[Table]:
    rows = []
    for family in with_progress(list(_FAMILIES), "Scaling"):
        shallow, deep = in_fresh_process(_compile_seconds, family, settings.folder / "stack.pte")
        rows.append(
            {
                "Layer": family,
                f"{_SHALLOW} layers, s": f"{shallow:.3f}",
                f"{_DEEP} layers, s": f"{deep:.3f}",
                "Growth": f"{deep / shallow:.1f}",
                "Target": at_most(deep / shallow, _GROWTH_TARGET),
            }
        )
    yield Table("Compile time at ten times the layers", rows)
    yield Table("Compile time of an unrolled recurrent layer", list(_unrolled_rows()))


def _unrolled_rows() -> Iterator[dict[str, str]]:
    cases = {f"{layer.__name__} on {target}": (layer, target) for layer, target in _UNROLLED}
    for name in with_progress(list(cases), "Unrolling"):
        seconds = in_fresh_process(_unrolled_seconds, *cases[name])
        growth = (seconds[-1] / _STEPS[-1]) / (seconds[0] / _STEPS[0])
        yield {
            "Layer": name,
            **{f"{n} steps, s": f"{each:.1f}" for n, each in zip(_STEPS, seconds, strict=True)},
            "Growth of a step's time": f"{growth:.2f}",
            "Target": at_most(growth, _STEP_GROWTH_TARGET),
        }


def _unrolled_seconds(layer: type[nn.LSTM | nn.GRU], target: str) -> list[float]:
    """The time at each length, Vela's included, after a compile that loads the toolchain."""
    torch.manual_seed(0)
    model = layer(16, 32).eval()

    def seconds(steps: int) -> float:
        inputs = (torch.randn(steps, 1, 16),)
        program, quantize = torch.export.export(model, inputs), ld.Quantize("int8", [inputs])
        return cpu_seconds(lambda: ld.compile(program, target=target, quantize=quantize))

    seconds(2)
    return list(map(seconds, _STEPS))


def _compile_seconds(family: str, path: Path) -> list[float]:
    """The best time at each depth. The depths take turns, as the machine's speed drifts."""
    stacks = [_FAMILIES[family](depth) for depth in (_SHALLOW, _DEEP)]
    programs = [torch.export.export(model.eval(), make_inputs()) for model, make_inputs in stacks]
    rounds = [
        [cpu_seconds(functools.partial(LOWERDECK.write, program, path)) for program in programs]
        for _ in range(_REPEATS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]
