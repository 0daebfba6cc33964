"""Encodes a region as a TOSA graph for Vela, and caches Vela's result for each schedule."""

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
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_ethosu.workarounds import allocation_padding
from lowerdeck_ethosu.workarounds.known_faults import before_views
from lowerdeck_tosa.api import Encoded

SMALLEST = Schedule("Size", 0)
"""The schedule that needs the least SRAM."""
SMALLEST_UNPACKED = replace(SMALLEST, reuses_memory=False)
"""`SMALLEST` without memory allocation: a quick way to see Vela's operations and live ranges."""

_MANY_NODES = 400
"""Above this many nodes, memory allocation can take nearly all of Vela's time."""
_FEW_OPERATIONS = 500
"""Up to this many NPU operations, Vela's own allocation search takes a few seconds at most."""
_PADDING_PER_PEAK_BYTE, _LEAST_PADDING, _MOST_PADDING = 4, 1 << 20, 1 << 28
_TOLERATED_WASTE, _NEGLIGIBLE_BYTES = 1.02, 256
_MOST_OPERATIONS_TO_SEARCH, _MOST_OPERATIONS_TO_SEARCH_ON_REQUEST = 1000, 2500
"""An allocation search takes about 5 s for 1,000 NPU operations, and 40 s for 2,500."""


class RegionGraph:
    """A region's TOSA graph, which can be compiled with several schedules.

    The operators of `isolated` nodes are separated from their producers by no-ops.
    """

    def __init__(
        self, region: Region, compilation: Compilation, system: System, isolated: set[Node]
    ) -> None:
        self._region, self._compilation, self._system = region, compilation, system
        self.isolated = isolated
        self._separated_rescales: set[int] = set()
        self._results: dict[Schedule, Compiled | VelaError] = {}
        self._padded_graphs: dict[tuple[int, int], Encoded] = {}
        self.has_cache = system.has_cache
        self.is_long = len(region.nodes) > _MANY_NODES
        self.tosa = self._encode(out := NpuEmitter(system.npu, set(), isolated))
        if out.risky_rescales:
            sources = (each.source for each in self.compile(SMALLEST_UNPACKED).operations)
            unfused = {self.tosa.operator_names[at] for at in sources if at is not None}
            self._separated_rescales = {
                n for n, rescale in enumerate(out.risky_rescales) if rescale.name in unfused
            }
        if self._separated_rescales:
            self._results.clear()
            self.tosa = self._encode(
                out := NpuEmitter(system.npu, self._separated_rescales, isolated)
            )
        self.values = dict(_named_values(out, region))
        """The region's values, by the names of the TOSA tensors that hold their elements."""

    def compile(self, schedule: Schedule) -> Compiled:
        """Compile the graph. Raises `VelaError` if Vela refuses it or crashes."""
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
        """The largest graph that gets an allocation search. It is larger if the user has asked for
        little SRAM.
        """
        compilation = self._compilation
        is_requested = compilation.optimize == "size" or compilation.options["sram_budget"]
        return _MOST_OPERATIONS_TO_SEARCH_ON_REQUEST if is_requested else _MOST_OPERATIONS_TO_SEARCH

    def _compile(self, schedule: Schedule) -> Compiled:
        is_quick = not self.is_long or not schedule.reuses_memory
        is_quick = is_quick or len(self.compile(SMALLEST_UNPACKED).operations) <= _FEW_OPERATIONS
        if is_quick or (schedule == SMALLEST and self._smallest_packs_at_once):
            return self._run_vela(self.tosa, schedule)
        try:
            return self._compile_with_padding(schedule)
        except VelaError:
            # The schedule search needs `SMALLEST`, and can do without any other.
            if schedule != SMALLEST:
                raise
        return self._run_vela(self.tosa, schedule)

    def _compile_with_padding(self, schedule: Schedule) -> Compiled:
        """Compile a long graph with padding, so that Vela keeps its first allocation.

        If that allocation wastes memory and the graph is small enough, Vela then searches for one
        that is close to the peak.
        """
        if schedule.optimize == "Size" and not self.has_cache:
            # `Size` uses all memory up to the peak, and the padding would raise that peak.
            schedule = Schedule("Performance", self._peak_bytes)
        ample = min(_PADDING_PER_PEAK_BYTE * self._peak_bytes + _LEAST_PADDING, _MOST_PADDING)
        first = self._compile_within(schedule, ample)
        enough = int(_TOLERATED_WASTE * peak_bytes(first.placements, SCRATCH)) + _NEGLIGIBLE_BYTES
        is_wasteful = first.scratch_bytes > enough and not self.has_cache
        if is_wasteful and len(first.operations) <= self._most_operations_to_search:
            with contextlib.suppress(VelaError):
                second = self._compile_within(schedule, enough)
                return min(first, second, key=lambda each: each.scratch_bytes)
        return first

    def _compile_within(self, schedule: Schedule, scratch_bytes: int) -> Compiled:
        """Compile with padding that ends Vela's search once tensors fit in `scratch_bytes`."""
        has_cache, cache_bytes = self.has_cache, 0
        if has_cache:
            limit = min(schedule.sram_limit or 0, scratch_bytes)
            cache_bytes = allocation_padding.round_down(limit)
            schedule = replace(schedule, sram_limit=cache_bytes)
        # The outputs are live at the same time as the padding.
        outputs = (delegate_io_type(y.type) for y in self._region.outputs)
        taken = sum(align(each.max_elements * each.dtype.itemsize, ALIGNMENT) for each in outputs)
        sizes = scratch_bytes - taken, cache_bytes
        if sizes not in self._padded_graphs:
            out = allocation_padding.PaddingEmitter(
                self._system.npu, self._separated_rescales, self.isolated, *sizes
            )
            self._padded_graphs[sizes] = self._encode(out)
        tosa = self._padded_graphs[sizes]
        compiled = self._run_vela(tosa, schedule)
        return allocation_padding.strip(compiled, tosa, len(self._region.outputs), has_cache)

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
            # Vela drops a reshape, and keeps the name of either its input or its output.
            yield from ((each.name, value) for each in (tensor, before_views(tensor)) if each.name)
