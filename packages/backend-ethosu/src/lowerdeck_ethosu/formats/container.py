"""What `Build` needs of each format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from lowerdeck.backend import Compilation, Region, Step, partition
from lowerdeck.ir import Graph
from lowerdeck.passes import Pass
from lowerdeck_ethosu.cpu_cost import Rates
from lowerdeck_ethosu.vela.driver import Compiled

MOST_PORTS = 1 << 16
"""The most inputs and outputs that one region may have."""
CACHE_LINE_BYTES = 32
"""The line of a Cortex-M's data cache. The driver cleans and invalidates whole lines, so memory
that the NPU writes must not share one with other data.
"""


class Footprint(NamedTuple):
    """The bytes that a format puts in two of a memory mode's areas. The third is the cache."""

    arena_bytes: int
    """The inputs, outputs, state and activations, including the NPU's scratch."""
    constant_bytes: int
    """The command streams and the weights, and whatever cannot be stored apart from them."""


class Container(ABC):
    """The state of writing one file or folder in some format."""

    cpu_rates: ClassVar[Rates]
    """The speed of the kernels that the format calls on the CPU."""

    def __init__(self) -> None:
        self._streams: dict[int, Compiled] = {}
        self._details: Mapping[str, Any] = {}

    @property
    @abstractmethod
    def regions(self) -> list[Region]:
        """The regions that the NPU will run, available after the pass `partition`."""

    @abstractmethod
    def passes(self) -> Sequence[Pass[Compilation]]:
        """Return the passes from `partition` to `serialize`. All but the first need `fill`."""

    @abstractmethod
    def footprint(self, compilation: Compilation) -> Footprint:
        """Plan the memory around the streams that were last filled in, and return its size."""

    def fill(self, streams: Sequence[Compiled], details: Mapping[str, Any]) -> None:
        """Set Vela's result for each of the `regions`, and the facts for `lowerdeck inspect`."""
        self._streams = dict(zip(map(id, self.regions), streams, strict=True))
        self._details = details

    def stream_of(self, region: Region) -> Compiled:
        return self._streams[id(region)]

    @property
    def streams(self) -> list[Compiled]:
        return list(self._streams.values())

    @property
    def scratch_bytes(self) -> int:
        """The size of the NPU's scratch, which all regions share."""
        return max((each.scratch_bytes for each in self.streams), default=0)

    @property
    def fast_scratch_bytes(self) -> int:
        """The size of the NPU's cache, which all regions share."""
        return max((each.fast_scratch_bytes for each in self.streams), default=0)


class SteppedContainer(Container):
    """A format whose own writer knows nothing of regions, so that the steps are found here."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[Graph, list[Step]] = {}
        """The regions and the CPU's nodes of each graph, in running order."""

    @property
    def regions(self) -> list[Region]:
        return [step for steps in self.steps.values() for step in steps if isinstance(step, Region)]

    def partition_pass(self) -> Pass[Compilation]:
        return Pass("partition", self._partition)

    def _partition(self, compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            self.steps[graph] = partition(graph, compilation.lowerings.find, MOST_PORTS)
