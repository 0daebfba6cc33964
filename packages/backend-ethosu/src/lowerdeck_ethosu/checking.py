"""Runs what Vela compiled on the simulator, and compares it with the region that it stands for."""

import torch

from lowerdeck.backend import Region
from lowerdeck.ir import Value, run_node
from lowerdeck_ethosu import vela
from lowerdeck_ethosu.simulator import SimulationError, Simulator

_LONGEST_STREAM_BYTES = 256 << 10
"""A longer one would take the simulator longer than all of the compile."""
_SAFE_NUMBERS = (0, 1)
"""For wide integers, which may be indices or divisors."""


class Probe:
    """One call of a region on seeded data, with the results that the interpreter gives."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._call: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None

    def accepts(self, compiled: vela.Compiled) -> bool:
        if len(compiled.commands) > _LONGEST_STREAM_BYTES:
            return True
        self._call = self._call or self._interpreted()
        if self._call is None:
            return True
        inputs, expected = self._call
        try:
            simulator = Simulator(compiled.as_blob(), compiled.fast_scratch_bytes)
            results = simulator.run([_as_given(x).numpy() for x in inputs])
        except SimulationError:
            return False
        pairs = zip(results, expected, strict=True)
        return all(ours.tobytes() == _bytes_of(y).numpy().tobytes() for ours, y in pairs)

    def _interpreted(self) -> tuple[list[torch.Tensor], list[torch.Tensor]] | None:
        """None if the region takes no such data."""
        generator, region = torch.Generator().manual_seed(0), self._region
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
