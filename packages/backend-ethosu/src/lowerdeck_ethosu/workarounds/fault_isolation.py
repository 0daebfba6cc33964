"""Finds the nodes of a region that Vela compiles wrongly unless they are kept apart.

Such faults lie between neighbours. So a large region is searched in small overlapping parts, which
takes about as long as two compiles of the whole, however many faults it has.
"""

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import Compilation, Region
from lowerdeck.ir import Node
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela.driver import Schedule
from lowerdeck_ethosu.vela.region_graph import SMALLEST, SMALLEST_UNPACKED, RegionGraph
from lowerdeck_ethosu.vela_server import VelaError
from lowerdeck_ethosu.workarounds.stream_check import StreamCheck

_NODES_OF_A_PART = 24
_REACH = 5
"""A part also holds the nodes that come up to this many steps before its own."""
_MOST_SEARCHES = 3
"""For single nodes in one region. After them, all nodes that are still suspected are kept apart."""


class FaultIsolator:
    def __init__(self, compilation: Compilation, system: System) -> None:
        self._compilation, self._system = compilation, system

    def find_correct_graph(self, probe: StreamCheck) -> tuple[RegionGraph, bool]:
        """A source whose smallest schedule is right, and whether it passes the strict check too.

        Raises `UnsupportedError` if there is none.
        """
        isolated: set[Node] = set()
        hopeless: list[StreamCheck] = []
        for part in probe.of_parts(_parts(probe.region)):
            if found := self._fewest(part, set(), SMALLEST_UNPACKED, is_strict=True):
                isolated |= found.isolated
            else:
                hopeless.append(part)
        if source := self._fewest(probe, isolated, SMALLEST, is_strict=True):
            return source, True
        # The strict check can suspect a tensor wrongly, so a refusal takes a wrong output.
        for suspect in hopeless or [probe]:
            node, up_to_node = self._first_failing(suspect, is_strict=True)
            if not self._attempt(
                up_to_node, set(up_to_node.region.nodes), SMALLEST_UNPACKED, False
            ):
                raise self._refusal(node)
        if source := self._fewest(probe, isolated, SMALLEST, is_strict=False):
            return source, False
        raise self._refusal(self._first_failing(probe, is_strict=False)[0])

    def _fewest(
        self, probe: StreamCheck, known: set[Node], schedule: Schedule, is_strict: bool
    ) -> RegionGraph | None:
        """A right source that isolates the `known` nodes and few others, if there is one."""
        nodes, stop = probe.region.nodes, len(probe.region.nodes)
        needed = frozenset(known)

        @functools.cache
        def attempt(isolated: frozenset[Node]) -> RegionGraph | None:
            return self._attempt(probe, set(isolated), schedule, is_strict)

        def suffices(count: int) -> bool:
            return bool(attempt(needed.union(nodes[:count])))

        if not attempt(needed) and not attempt(needed.union(nodes)):
            return None
        for _ in range(_MOST_SEARCHES):
            if attempt(needed):
                return attempt(needed)
            # The shortest run from the start that suffices ends in a node that is needed.
            stop = bisect.bisect_left(range(stop), True, key=suffices) - 1
            needed |= {nodes[stop]}
        return attempt(needed) or attempt(needed.union(nodes[:stop]))

    def _attempt(
        self, probe: StreamCheck, isolated: set[Node], schedule: Schedule, is_strict: bool
    ) -> RegionGraph | None:
        try:
            source = RegionGraph(probe.region, self._compilation, self._system, isolated)
            compiled = source.compile(schedule)
        except VelaError:
            return None
        return source if probe.accepts(compiled, source.values if is_strict else None) else None

    def _first_failing(self, probe: StreamCheck, is_strict: bool) -> tuple[Node, StreamCheck]:
        """Vela names nothing of the model, so find the shortest run of nodes that it fails on."""
        nodes = probe.region.nodes

        def up_to(index: int) -> StreamCheck:
            return next(probe.of_parts([_around(nodes[: index + 1], _places(nodes))]))

        def fails(index: int) -> bool:
            run = up_to(index)
            return not self._attempt(run, set(run.region.nodes), SMALLEST_UNPACKED, is_strict)

        index = bisect.bisect_left(range(len(nodes) - 1), True, key=fails)
        return nodes[index], up_to(index)

    def _refusal(self, node: Node) -> UnsupportedError:
        operands = ", ".join(str(x.type) for x in node.inputs)
        layer = node.origin.module or node.origin.op
        return UnsupportedError(
            f"`{node.origin.op}` cannot be compiled for {self._compilation.target.name}: Vela has "
            f"no right way to run its `{node.op.name}` of {operands}.\n  {node.origin}\n"
            f'  Keep it on the CPU with `ld.Quantize(..., precision={{"{layer}": "float"}})`, or '
            "change its shapes."
        )


def _parts(region: Region) -> list[Region]:
    """Parts that hold each node together with its near ancestors. A small region has none."""
    nodes, places = region.nodes, _places(region.nodes)
    if len(nodes) <= 2 * _NODES_OF_A_PART:
        return []
    parts = []
    for start in range(0, len(nodes), _NODES_OF_A_PART):
        members = set(nodes[start : start + _NODES_OF_A_PART])
        for _ in range(_REACH):
            members |= {x.producer for node in members for x in node.inputs if x.producer in places}
        parts.append(_around(members, places))
    return parts


def _places(nodes: Sequence[Node]) -> dict[Node, int]:
    return {node: place for place, node in enumerate(nodes)}


def _around(nodes: Iterable[Node], places: dict[Node, int]) -> Region:
    """A region of these nodes and, since sums of 48 bits cannot leave the NPU, their partners."""
    members = set(nodes)
    members |= {x.producer for node in members for x in node.inputs if _is_wide_sum(x.producer)}
    members |= {user for node in members if _is_wide_sum(node) for user in node.output.users}
    return Region.around(sorted(members & places.keys(), key=places.__getitem__))


def _is_wide_sum(node: Node | None) -> TypeGuard[Node]:
    return bool(
        node and node.op.qualified_name.startswith("integer") and node.output.dtype == torch.int64
    )
