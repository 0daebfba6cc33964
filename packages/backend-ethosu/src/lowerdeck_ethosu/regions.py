"""Takes one region through Vela, to results that are known to be right."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import Compilation, Region
from lowerdeck.ir import Node
from lowerdeck_ethosu import emitter, vela
from lowerdeck_ethosu.checking import Probe
from lowerdeck_ethosu.system import System
from lowerdeck_tosa.api import Encoded

_SMALLEST = vela.Schedule("Size", 0)
_SKETCH = vela.Schedule("Size", 0, reuses_memory=False)


@dataclass(frozen=True)
class Checked:
    tosa: Encoded
    compile: Callable[[vela.Schedule], vela.Compiled]
    probe: Probe


class RegionCompiler:
    def __init__(self, compilation: Compilation, system: System) -> None:
        self._compilation, self._system = compilation, system

    def checked(self, region: Region) -> Checked:
        """Where Vela gets a region wrong, the fewest nodes in a row are kept from being merged."""
        if found := self._mended(region):
            return found
        raise self._blame(region)

    def _mended(self, region: Region) -> Checked | None:
        probe, count = Probe(region), len(region.nodes)

        @functools.cache
        def attempt(first: int, stop: int) -> Checked | None:
            return self._attempt(region, probe, set(region.nodes[first:stop]))

        if attempt(0, 0) or not attempt(0, count):
            return attempt(0, 0)
        stop = bisect.bisect_left(range(count), True, key=lambda end: bool(attempt(0, end)))
        first = bisect.bisect_left(range(stop), True, key=lambda at: not attempt(at, stop)) - 1
        return attempt(first, stop)

    def _attempt(self, region: Region, probe: Probe, isolated: set[Node]) -> Checked | None:
        lowerings, npu = self._compilation.lowerings, self._system.npu
        try:
            tosa = emitter.encode(region, lowerings, npu, self._unfused, isolated)
            compile = functools.cache(functools.partial(self._compile, tosa))
            return Checked(tosa, compile, probe) if probe.accepts(compile(_SMALLEST)) else None
        except vela.VelaError:
            return None

    def _compile(self, tosa: Encoded, schedule: vela.Schedule) -> vela.Compiled:
        return vela.compile_tosa(tosa.data, self._system, schedule, lists_operations=True)

    def _unfused(self, tosa: Encoded) -> set[str]:
        operations = self._compile(tosa, _SKETCH).operations
        return {tosa.operator_names[each.source] for each in operations if each.source is not None}

    def _blame(self, region: Region) -> UnsupportedError:
        """Vela names nothing of the model, so find the shortest run of nodes that it fails on."""

        def fails(index: int) -> bool:
            last = region.nodes[index]
            # Sums of 48 bits cannot leave the NPU.
            is_open = last.op.name.startswith("integer") and last.output.dtype == torch.int64
            part = Region.around(region.nodes[: index + 1 + is_open])
            return not self._attempt(part, Probe(part), set(part.nodes))

        node = region.nodes[bisect.bisect_left(range(len(region.nodes) - 1), True, key=fails)]
        operands = ", ".join(str(x.type) for x in node.inputs)
        layer = node.origin.module or node.origin.op
        return UnsupportedError(
            f"`{node.origin.op}` cannot be compiled for {self._compilation.target.name}: Vela has "
            f"no right way to run its `{node.op.name}` of {operands}.\n  {node.origin}\n"
            f'  Keep it on the CPU with `ld.Quantize(..., precision={{"{layer}": "float"}})`, or '
            "change its shapes."
        )
