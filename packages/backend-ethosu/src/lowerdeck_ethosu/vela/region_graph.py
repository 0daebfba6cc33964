"""A region as the TOSA graph that Vela is given, and Vela's results for it."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from lowerdeck.backend import Compilation, Region, align
from lowerdeck.ir import Node, Value
from lowerdeck_ethosu.emitter import NpuEmitter, delegate_io_type
from lowerdeck_ethosu.simulator.memory import SCRATCH
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver
from lowerdeck_ethosu.vela.allocation import ALIGNMENT, packs_at_once, peak_bytes
from lowerdeck_ethosu.vela.driver import Compiled, Schedule
from lowerdeck_ethosu.vela_server import VelaError
from lowerdeck_ethosu.workarounds import allocation_padding
from lowerdeck_ethosu.workarounds.known_faults import before_views
from lowerdeck_tosa.api import Encoded

SMALLEST = Schedule("Size", 0)
SMALLEST_UNPACKED = replace(SMALLEST, reuses_memory=False)

_MANY_NODES = 400
"""Past this, placing tensors in memory can be nearly all of Vela's time."""
_FEW_OPERATIONS = 500
"""Where the nodes fuse into no more than these, Vela's own search takes a few seconds at most."""
_BALLAST_PER_PEAK_BYTE, _LEAST_BALLAST, _MOST_BALLAST = 4, 1 << 20, 1 << 28
_TOLERATED_WASTE, _NEGLIGIBLE_BYTES = 1.02, 256
_MOST_OPERATIONS_TO_SEARCH, _MOST_OPERATIONS_TO_SEARCH_ON_REQUEST = 1000, 2500
"""A search takes about 5 s at the first size, and 40 s at the second."""


class RegionGraph:
    """The operators of `isolated` nodes are kept apart from whatever makes their operands."""

    def __init__(
        self, region: Region, compilation: Compilation, system: System, isolated: set[Node]
    ) -> None:
        self._region, self._compilation, self._system = region, compilation, system
        self.isolated = isolated
        self._guarded: set[int] = set()
        self._results: dict[Schedule, Compiled | VelaError] = {}
        self._ballasted: dict[tuple[int, int], Encoded] = {}
        self.has_cache = system.has_cache
        self.is_long = len(region.nodes) > _MANY_NODES
        self.tosa = self._encode(out := NpuEmitter(system.npu, set(), isolated))
        if out.at_risk:
            places = (each.source for each in self.compile(SMALLEST_UNPACKED).operations)
            unfused = {self.tosa.operator_names[at] for at in places if at is not None}
            self._guarded = {n for n, rescale in enumerate(out.at_risk) if rescale.name in unfused}
        if self._guarded:
            self._results.clear()
            self.tosa = self._encode(out := NpuEmitter(system.npu, self._guarded, isolated))
        self.values = dict(_named_values(out, region))
        """The region's values, by the names of the TOSA tensors that hold their elements."""

    def compile(self, schedule: Schedule) -> Compiled:
        """Raises `VelaError` if Vela refuses the graph, or crashes on it."""
        if schedule not in self._results:
            try:
                self._results[schedule] = self._compile(schedule)
            except VelaError as error:
                self._results[schedule] = error
        if isinstance(result := self._results[schedule], VelaError):
            raise result
        return result

    @functools.cached_property
    def _peak_bytes(self) -> int:
        return peak_bytes(self.compile(SMALLEST_UNPACKED).placements, SCRATCH)

    @functools.cached_property
    def _smallest_packs_at_once(self) -> bool:
        return packs_at_once(self.compile(SMALLEST_UNPACKED).placements, SCRATCH)

    @property
    def _most_operations_to_search(self) -> int:
        """A long search is only for a user who has asked for little SRAM."""
        compilation = self._compilation
        is_requested = compilation.optimize == "size" or compilation.options["sram_budget"]
        return _MOST_OPERATIONS_TO_SEARCH_ON_REQUEST if is_requested else _MOST_OPERATIONS_TO_SEARCH

    def _compile(self, schedule: Schedule) -> Compiled:
        is_quick = not self.is_long or not schedule.reuses_memory
        is_quick = is_quick or len(self.compile(SMALLEST_UNPACKED).operations) <= _FEW_OPERATIONS
        if is_quick or (schedule == SMALLEST and self._smallest_packs_at_once):
            return self._run_vela(self.tosa, schedule)
        try:
            return self._with_ballast(schedule)
        except VelaError:
            # The search can do without any other schedule.
            if schedule != SMALLEST:
                raise
        return self._run_vela(self.tosa, schedule)

    def _with_ballast(self, schedule: Schedule) -> Compiled:
        """Vela's first placement, unless that wastes memory and a search for less is affordable."""
        if schedule.optimize == "Size" and not self.has_cache:
            # This schedule spends all memory up to the peak, which would be the ballast's.
            schedule = Schedule("Performance", self._peak_bytes)
        ample = min(_BALLAST_PER_PEAK_BYTE * self._peak_bytes + _LEAST_BALLAST, _MOST_BALLAST)
        first = self._placed_within(schedule, ample)
        enough = int(_TOLERATED_WASTE * peak_bytes(first.placements, SCRATCH)) + _NEGLIGIBLE_BYTES
        is_wasteful = first.scratch_bytes > enough and not self.has_cache
        if is_wasteful and len(first.operations) <= self._most_operations_to_search:
            with contextlib.suppress(VelaError):
                second = self._placed_within(schedule, enough)
                return min(first, second, key=lambda each: each.scratch_bytes)
        return first

    def _placed_within(self, schedule: Schedule, scratch_bytes: int) -> Compiled:
        """Vela stops placing tensors once they fit in `scratch_bytes`, and in the cache."""
        has_cache, cache_bytes = self.has_cache, 0
        if has_cache:
            limit = min(schedule.sram_limit or 0, scratch_bytes)
            cache_bytes = allocation_padding.rounded(limit)
            schedule = replace(schedule, sram_limit=cache_bytes)
        # The outputs are alive beside the ballast.
        outputs = (delegate_io_type(y.type) for y in self._region.outputs)
        taken = sum(align(each.max_elements * each.dtype.itemsize, ALIGNMENT) for each in outputs)
        sizes = scratch_bytes - taken, cache_bytes
        if sizes not in self._ballasted:
            out = allocation_padding.PaddingEmitter(
                self._system.npu, self._guarded, self.isolated, *sizes
            )
            self._ballasted[sizes] = self._encode(out)
        tosa = self._ballasted[sizes]
        compiled = self._run_vela(tosa, schedule)
        return allocation_padding.without(compiled, tosa, len(self._region.outputs), has_cache)

    def _run_vela(self, tosa: Encoded, schedule: Schedule) -> Compiled:
        time_limit = self._compilation.options["vela_time_limit"]
        return driver.compile_tosa(
            tosa.data,
            self._system,
            schedule,
            lists_operations=True,
            lists_placements=self.is_long,
            time_limit=time_limit,
        )

    def _encode(self, out: NpuEmitter) -> Encoded:
        region = self._region
        inputs, outputs = (
            [(f"{side}_{number}", value) for number, value in enumerate(values)]
            for side, values in (("input", region.inputs), ("output", region.outputs))
        )
        return out.encode(region.nodes, inputs, outputs, self._compilation.lowerings)


def _named_values(out: NpuEmitter, region: Region) -> Iterator[tuple[str, Value]]:
    for node in region.nodes:
        for value in node.outputs:
            tensor = out.tensor(value)
            # Vela drops a reshape, and keeps the name of either of its ends.
            yield from ((each.name, value) for each in (tensor, before_views(tensor)) if each.name)
