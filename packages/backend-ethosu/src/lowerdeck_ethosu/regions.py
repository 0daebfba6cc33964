"""Takes regions through Vela, to results that are known to be right."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import Compilation, Region
from lowerdeck.ir import Node
from lowerdeck_ethosu import emitter, search, vela
from lowerdeck_ethosu.checking import Probe
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela_process import VelaError
from lowerdeck_tosa.api import Encoded

_SKETCH = replace(search.SMALLEST, reuses_memory=False)


@dataclass(frozen=True)
class _Source:
    tosa: Encoded
    compile: Callable[[vela.Schedule], vela.Compiled]
    probe: Probe


class RegionCompiler:
    def __init__(self, compilation: Compilation, system: System) -> None:
        self._compilation, self._system = compilation, system

    def best(
        self, regions: Sequence[Region], goal: search.Goal
    ) -> list[tuple[Encoded, vela.Compiled]]:
        with contextlib.suppress(VelaError):
            sources = [self._source(region, Probe(region), set()) for region in regions]
            chosen = search.choose([search.candidates(x.compile, goal) for x in sources], goal)
            pairs = list(zip(sources, chosen, strict=True))
            if all(source.probe.accepts(result) for source, result in pairs):
                return [(source.tosa, result) for source, result in pairs]
        sources = [self._mended(region) or self._refuse(region) for region in regions]
        right = [list(filter(x.probe.accepts, search.candidates(x.compile, goal))) for x in sources]
        return list(zip((x.tosa for x in sources), search.choose(right, goal), strict=True))

    def _mended(self, region: Region) -> _Source | None:
        """With the fewest nodes in a row kept from being merged that make it right."""
        probe, count = Probe(region), len(region.nodes)

        @functools.cache
        def attempt(first: int, stop: int) -> _Source | None:
            return self._attempt(region, probe, set(region.nodes[first:stop]))

        if attempt(0, 0) or not attempt(0, count):
            return attempt(0, 0)
        stop = bisect.bisect_left(range(count), True, key=lambda end: bool(attempt(0, end)))
        first = bisect.bisect_left(range(stop), True, key=lambda at: not attempt(at, stop)) - 1
        return attempt(first, stop)

    def _attempt(self, region: Region, probe: Probe, isolated: set[Node]) -> _Source | None:
        try:
            source = self._source(region, probe, isolated)
            return source if probe.accepts(source.compile(search.SMALLEST)) else None
        except VelaError:
            return None

    def _source(self, region: Region, probe: Probe, isolated: set[Node]) -> _Source:
        lowerings, npu = self._compilation.lowerings, self._system.npu
        tosa = emitter.encode(region, lowerings, npu, self._unfused, isolated)
        return _Source(tosa, functools.cache(functools.partial(self._compile, tosa)), probe)

    def _compile(self, tosa: Encoded, schedule: vela.Schedule) -> vela.Compiled:
        return vela.compile_tosa(tosa.data, self._system, schedule, lists_operations=True)

    def _unfused(self, tosa: Encoded) -> set[str]:
        operations = self._compile(tosa, _SKETCH).operations
        return {tosa.operator_names[each.source] for each in operations if each.source is not None}

    def _refuse(self, region: Region) -> NoReturn:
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
        raise UnsupportedError(
            f"`{node.origin.op}` cannot be compiled for {self._compilation.target.name}: Vela has "
            f"no right way to run its `{node.op.name}` of {operands}.\n  {node.origin}\n"
            f'  Keep it on the CPU with `ld.Quantize(..., precision={{"{layer}": "float"}})`, or '
            "change its shapes."
        )
