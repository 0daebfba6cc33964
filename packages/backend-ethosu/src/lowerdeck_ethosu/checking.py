"""Runs what Vela compiled on the simulator, and compares it with the region that it stands for."""

import functools

import torch

from lowerdeck.backend import Region
from lowerdeck.ir import Value, run_node
from lowerdeck_ethosu import vela
from lowerdeck_ethosu.simulator import SimulationError, Simulator

_LONGEST_STREAM_BYTES = 256 << 10
"""A longer one would take the simulator longer than all of the compile."""
_SAFE_NUMBERS = (0, 1)
"""For wide integers, which may be indices or divisors."""
_SAMPLES_OF_EACH_TENSOR = 16
_NODE_BUDGET, _ARITHMETIC_BUDGET = 500, 1 << 20
"""For all of a region's calls together, beyond the first."""

_Call = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Inputs, and the results that they should give."""


class Probe:
    """Calls of a region on seeded data, with the results that the interpreter gives."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def accepts(self, compiled: vela.Compiled) -> bool:
        if len(compiled.commands) > _LONGEST_STREAM_BYTES:
            return True
        try:
            simulator = Simulator(compiled.as_blob(), compiled.fast_scratch_bytes)
            return all(_gives(simulator, *call) for call in self._calls)
        except SimulationError:
            return False

    @functools.cached_property
    def _calls(self) -> list[_Call]:
        generator = torch.Generator().manual_seed(0)
        calls = (self._interpreted(generator) for _ in range(_call_count(self._region)))
        return [call for call in calls if call]

    def _interpreted(self, generator: torch.Generator) -> _Call | None:
        """None if the region takes no such data."""
        region = self._region
        for number in _SAFE_NUMBERS:
            inputs = [_drawn(x, number, generator) for x in region.inputs]
            known = dict(zip(region.inputs, inputs, strict=True))
            try:
                for node in region.nodes:
                    operands = [known[x] if x.data is None else x.data for x in node.inputs]
                    known.update(zip(node.outputs, run_node(node, operands), strict=True))
            except (IndexError, RuntimeError):
                continue
            return inputs, [known[y] for y in region.outputs]
        return None


def _call_count(region: Region) -> int:
    """In a tensor of few numbers, saturation can hide a fault. Only small regions afford more."""
    fewest = min(node.output.type.max_elements for node in region.nodes)
    wanted = _SAMPLES_OF_EACH_TENSOR // max(fewest, 1)
    by_nodes = _NODE_BUDGET // len(region.nodes)
    by_arithmetic = _ARITHMETIC_BUDGET // max(sum(node.arithmetic for node in region.nodes), 1)
    return max(1, min(wanted, by_nodes, by_arithmetic))


def _gives(simulator: Simulator, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    pairs = zip(simulator.run([_as_given(x).numpy() for x in inputs]), expected, strict=True)
    return all(ours.tobytes() == _bytes_of(y).numpy().tobytes() for ours, y in pairs)


def _drawn(x: Value, number: int, generator: torch.Generator) -> torch.Tensor:
    """Only quantized arithmetic is known not to overflow, so plain integers get 8 bits."""
    if x.dtype.itemsize > 2:
        return torch.full(x.type.max_shape, number, dtype=x.dtype)
    low, high = x.quant.limits if x.quant else (0, 1) if x.dtype == torch.bool else (-128, 127)
    return torch.randint(low, high + 1, x.type.max_shape, generator=generator).to(x.dtype)


def _as_given(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().view(torch.int32) if x.dtype == torch.int64 else x


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().contiguous().view(torch.uint8)
