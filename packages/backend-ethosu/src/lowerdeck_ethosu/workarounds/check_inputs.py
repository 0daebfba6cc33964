"""Inputs on which to try a region."""

from collections.abc import Iterator, Sequence

import torch

from lowerdeck.backend import Compilation, Region
from lowerdeck.ir import Node, Value, run_graph
from lowerdeck.passes import value_range

Tensors = list[torch.Tensor]

_ANY = -(1 << 63), (1 << 63) - 1
_WIDE_RANGES = _ANY, (0, 99), (1, 7), (0, 1), (1, 2), (0, 0), (1, 1)
"""For integers of over 16 bits. They may be indices or divisors, so later ranges are tamer."""
_LEVELS_ALONG_AN_AXIS = 8
_FEWEST_ELEMENTS_FOR_PATCHES = 1024


def drawn(region: Region, generator: torch.Generator) -> Iterator[Tensors]:
    """Random inputs, once for each range that the wide integers may be drawn from."""
    for wide_range in _WIDE_RANGES:
        yield [_draw(x, wide_range, generator).to(x.dtype) for x in region.inputs]


def _draw(x: Value, wide_range: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    shape = x.type.max_shape
    if x.quant:
        low, high = x.quant.limits
        if x.type.max_elements >= _FEWEST_ELEMENTS_FOR_PATCHES:
            return (low + (high - low) * _patchy_noise(shape, generator)).round()
        return torch.randint(low, high + 1, shape, generator=generator)
    least, most = value_range(x)
    low, high = (int(min(max(end, least), most)) for end in _safe_range(x, wide_range))
    if high - low < 1 << 16:
        return torch.randint(low, high + 1, shape, generator=generator)
    of_any_magnitude = torch.randint(*_ANY, shape, generator=generator)
    of_any_magnitude >>= torch.randint(64, shape, generator=generator)
    return of_any_magnitude.clamp(low, high)


def _safe_range(x: Value, wide_range: tuple[int, int]) -> tuple[int, int]:
    """Numbers for a plain integer, on which the region's arithmetic is known not to overflow."""
    if x.dtype.itemsize <= 2:
        return -128, 127
    if x.dtype == torch.int32 and x.producer:
        return min(max(wide_range[0], 0), 1), min(wide_range[1], 1)
    return wide_range


def _patchy_noise(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Numbers from 0 to 1. A wide pool would level white noise out, and hide later faults."""
    levels = torch.rand([min(size, _LEVELS_ALONG_AN_AXIS) for size in shape], generator=generator)
    for axis, size in enumerate(shape):
        levels = levels.index_select(axis, torch.arange(size) * levels.shape[axis] // size)
    return (levels + torch.rand(shape, generator=generator)) / 2


def from_examples(region: Region, compilation: Compilation) -> Iterator[Tensors]:
    """What the region is given when the model runs on its example inputs, if it is reached."""
    if compilation.examples is None:
        return
    method = compilation.module.methods[compilation.module.main_name]
    graph, wanted = method.graph, set(region.inputs)
    given = [
        example.movedim(1, -1) if port.channels_last else example
        for port, example in zip(method.inputs, compilation.examples, strict=True)
        if port.type
    ]
    known = {x: _stored(x, real) for x, real in zip(graph.inputs, given, strict=True)}
    inputs = list(known.values())
    known |= {x: _stored(x, state.initial) for x, state in graph.states.items()}

    def keep(node: Node, results: Tensors) -> None:
        known.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0] in wanted)

    try:
        run_graph(graph, [x.clone() for x in inputs], observe=keep)
    except (IndexError, RuntimeError):
        return
    if wanted <= known.keys():
        yield [known[x] for x in region.inputs]


def _stored(x: Value, real: torch.Tensor) -> torch.Tensor:
    return x.quant.quantize(real.detach()) if x.quant else real.detach()
