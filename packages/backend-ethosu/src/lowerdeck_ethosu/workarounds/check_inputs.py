"""The inputs on which a region's command stream is checked."""

from collections.abc import Iterator, Sequence

import torch

from lowerdeck.backend import Compilation, Region, stored_inputs
from lowerdeck.ir import Node, Value, run_graph
from lowerdeck.passes import value_range

Tensors = list[torch.Tensor]

_ANY = -(1 << 63), (1 << 63) - 1
_LARGE_INTEGER_RANGES = _ANY, (0, 99), (1, 7), (0, 1), (1, 2), (0, 0), (1, 1)
"""The ranges to try for int32 and int64 inputs. They may be indices or divisors, so each later
range is more likely to be valid.
"""
_LEVELS_ALONG_AN_AXIS = 8
_FEWEST_ELEMENTS_FOR_PATCHES = 1024


def random_inputs(region: Region, generator: torch.Generator) -> Iterator[Tensors]:
    """Yield a set of random inputs for each of `_LARGE_INTEGER_RANGES`."""
    for large_range in _LARGE_INTEGER_RANGES:
        yield [_draw(x, large_range, generator).to(x.dtype) for x in region.inputs]


def _draw(x: Value, large_range: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    shape = x.type.max_shape
    if x.quant:
        low, high = x.quant.limits
        if x.type.max_elements >= _FEWEST_ELEMENTS_FOR_PATCHES:
            return (low + (high - low) * _patchy_noise(shape, generator)).round()
        return torch.randint(low, high + 1, shape, generator=generator)
    least, most = value_range(x)
    low, high = (int(min(max(limit, least), most)) for limit in _safe_range(x, large_range))
    if high - low < 1 << 16:
        return torch.randint(low, high + 1, shape, generator=generator)
    of_any_magnitude = torch.randint(*_ANY, shape, generator=generator)
    of_any_magnitude >>= torch.randint(64, shape, generator=generator)
    return of_any_magnitude.clamp(low, high)


def _safe_range(x: Value, large_range: tuple[int, int]) -> tuple[int, int]:
    """Return a range for an unquantized integer in which the region is known not to overflow."""
    if x.dtype.itemsize <= 2:
        return -128, 127
    if x.dtype == torch.int32 and x.producer:
        return min(max(large_range[0], 0), 1), min(large_range[1], 1)
    return large_range


def _patchy_noise(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Return noise from 0 to 1 that also varies over large patches.

    A large pool would average white noise to a constant, and so hide faults in later layers.
    """
    levels = torch.rand([min(size, _LEVELS_ALONG_AN_AXIS) for size in shape], generator=generator)
    for axis, size in enumerate(shape):
        levels = levels.index_select(axis, torch.arange(size) * levels.shape[axis] // size)
    return (levels + torch.rand(shape, generator=generator)) / 2


def from_examples(region: Region, compilation: Compilation) -> Iterator[Tensors]:
    """Run the model on its example inputs, and yield the region's inputs if that succeeds."""
    if compilation.examples is None:
        return
    method = compilation.module.methods[compilation.module.main_name]
    graph, wanted = method.graph, set(region.inputs)
    inputs = stored_inputs(method, compilation.examples)
    known = dict(zip(graph.inputs, inputs, strict=True))
    for x, state in graph.states.items():
        known[x] = x.quant.quantize(state.initial) if x.quant else state.initial

    def keep(node: Node, results: Tensors) -> None:
        known.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0] in wanted)

    try:
        run_graph(graph, [x.clone() for x in inputs], observe=keep)
    except (IndexError, RuntimeError):
        return
    if wanted <= known.keys():
        yield [known[x] for x in region.inputs]
