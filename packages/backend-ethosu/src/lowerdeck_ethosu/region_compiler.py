"""Takes regions through Vela, to results that are known to be right."""

from collections.abc import Sequence

from lowerdeck.backend import Compilation, Region
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver, schedule_search
from lowerdeck_ethosu.vela.region_graph import SMALLEST, RegionGraph
from lowerdeck_ethosu.vela_server import VelaError
from lowerdeck_ethosu.workarounds.fault_isolation import FaultIsolator
from lowerdeck_ethosu.workarounds.stream_check import StreamCheck
from lowerdeck_tosa.api import Encoded


class RegionCompiler:
    def __init__(self, compilation: Compilation, system: System) -> None:
        self._compilation, self._system = compilation, system

    def best(
        self, regions: Sequence[Region], goal: schedule_search.Goal
    ) -> list[tuple[Encoded, driver.Compiled]]:
        """Simulating takes longer than Vela, so only the results that are chosen are checked."""
        pools = [_Candidates(region, self._compilation, self._system, goal) for region in regions]
        while True:
            chosen = schedule_search.choose([pool.results for pool in pools], goal)
            pairs = list(zip(pools, chosen, strict=True))
            verdicts = [pool.check(result) for pool, result in pairs]
            if all(verdicts):
                return [(pool.source.tosa, result) for pool, result in pairs]


class _Candidates:
    """Vela's results for one region, less those that were found wrong."""

    def __init__(
        self, region: Region, compilation: Compilation, system: System, goal: schedule_search.Goal
    ) -> None:
        self._probe, self._mender = (
            StreamCheck(region, compilation),
            FaultIsolator(compilation, system),
        )
        self._goal, self._is_strict, self._is_mended = goal, True, False
        self._right: list[driver.Compiled] = []
        try:
            self.source = RegionGraph(region, compilation, system, set())
            self.results = schedule_search.candidates(self.source, goal)
        except VelaError:
            self._mend()

    def check(self, result: driver.Compiled) -> bool:
        """Whether a result is right. If not, it is dropped, and some right one remains."""
        values = self.source.values if self._is_strict else None
        if result in self._right or self._probe.accepts(result, values):
            self._right.append(result)
            return True
        if not self._is_mended:
            self._mend()
        self.results = [each for each in self.results if each != result or each in self._right]
        return False

    def _mend(self) -> None:
        self.source, self._is_strict = self._mender.find_correct_graph(self._probe)
        self._is_mended, self._right = True, [self.source.compile(SMALLEST)]
        self.results = [*self._right, *schedule_search.candidates(self.source, self._goal)]
