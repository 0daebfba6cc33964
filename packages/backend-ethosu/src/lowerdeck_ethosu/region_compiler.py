"""Compiles regions with Vela, and accepts only results that pass the check on the simulator."""

from collections.abc import Sequence
from dataclasses import replace

from lowerdeck.backend import Compilation, Region
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver, schedule_search
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_ethosu.vela.region_graph import SMALLEST, RegionGraph
from lowerdeck_ethosu.workarounds.fault_isolation import FaultIsolator
from lowerdeck_ethosu.workarounds.stream_check import StreamCheck
from lowerdeck_tosa.api import Encoded


def compile_regions(
    regions: Sequence[Region], compilation: Compilation, system: System, goal: schedule_search.Goal
) -> list[tuple[Encoded, driver.Compiled]]:
    """Return each region's TOSA graph and the best correct result for it.

    Simulating takes longer than compiling, so only the chosen results are checked.
    """
    candidates = [_Candidates(region, compilation, system) for region in regions]
    if goal.sram_budget is not None:
        smallest = [each.smallest() for each in candidates]
        working = max((each.sram_bytes for each in smallest), default=0)
        goal = replace(goal, sram_elsewhere=goal.total_sram(smallest) - working)
    for each in candidates:
        each.search(goal)
    while True:
        chosen = schedule_search.choose([each.results for each in candidates], goal)
        pairs = list(zip(candidates, chosen, strict=True))
        verdicts = [each.check(result, goal) for each, result in pairs]
        if all(verdicts):
            return [(each.graph.tosa, result) for each, result in pairs]


class _Candidates:
    """Vela's results for one region, without those that were found to be wrong."""

    def __init__(self, region: Region, compilation: Compilation, system: System) -> None:
        self._check = StreamCheck(region, compilation)
        self._isolator = FaultIsolator(compilation, system)
        self._is_strict, self._has_workaround = True, False
        self._verified: list[driver.Compiled] = []
        self.results: list[driver.Compiled] = []
        try:
            self.graph = RegionGraph(region, compilation, system, set())
        except VelaError:
            self._work_around_fault()

    def smallest(self) -> driver.Compiled:
        """Return the result of the schedule that needs the least SRAM."""
        try:
            return self.graph.compile(SMALLEST)
        except VelaError:
            self._work_around_fault()
        return self.graph.compile(SMALLEST)

    def search(self, goal: schedule_search.Goal) -> None:
        """Fill `results` with those of the schedules that are worth trying for a goal."""
        try:
            found = schedule_search.candidates(self.graph, goal)
        except VelaError:
            self._work_around_fault()
            found = schedule_search.candidates(self.graph, goal)
        self.results = [*self._verified, *found]

    def check(self, result: driver.Compiled, goal: schedule_search.Goal) -> bool:
        """Return whether a result is correct.

        A wrong result is dropped from `results`, which then holds at least one correct result.
        """
        values = self.graph.values if self._is_strict else None
        if result in self._verified or self._check.accepts(result, values):
            self._verified.append(result)
            return True
        if not self._has_workaround:
            self._work_around_fault()
            self.search(goal)
        self.results = [each for each in self.results if each != result or each in self._verified]
        return False

    def _work_around_fault(self) -> None:
        self.graph, self._is_strict = self._isolator.find_correct_graph(self._check)
        self._has_workaround, self._verified = True, [self.graph.compile(SMALLEST)]
