"""Finds the nodes that Vela miscompiles unless no-ops isolate them from their producers.

Such faults arise between neighbouring operators. A large region is therefore searched in small
overlapping parts, which takes about as long as two compilations of the whole, however many faults
it has.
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
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_ethosu.vela.region_graph import SMALLEST, SMALLEST_UNPACKED, RegionGraph
from lowerdeck_ethosu.workarounds.stream_check import StreamCheck

_NODES_OF_A_PART = 24
_ANCESTOR_DEPTH = 5
"""A part also holds the ancestors of its own nodes, up to this many steps back."""
_MOST_SEARCHES = 3
"""The most bisections for single nodes in one region. After them, every node that is still
suspected is isolated.
"""


class FaultIsolator:
    """Searches for the nodes of a region to isolate, by compiling and checking it repeatedly."""

    def __init__(self, compilation: Compilation, system: System) -> None:
        self._compilation, self._system = compilation, system

    def find_correct_graph(self, check: StreamCheck) -> tuple[RegionGraph, bool]:
        """Return a graph that is correct with the `SMALLEST` schedule, and whether it also passes
        the strict check.

        Raises `UnsupportedError` if no set of isolated nodes gives one.
        """
        isolated: set[Node] = set()
        unfixable: list[StreamCheck] = []
        for part in check.for_parts(_parts(check.region)):
            if found := self._isolate_fewest(part, set(), SMALLEST_UNPACKED, is_strict=True):
                isolated |= found.isolated
            else:
                unfixable.append(part)
        if graph := self._isolate_fewest(check, isolated, SMALLEST, is_strict=True):
            return graph, True
        # The strict check has false alarms, so only a wrong output justifies a refusal.
        for suspect in unfixable or [check]:
            node, up_to_node = self._first_failing(suspect, is_strict=True)
            if not self._attempt(
                up_to_node, set(up_to_node.region.nodes), SMALLEST_UNPACKED, is_strict=False
            ):
                raise self._refusal(node)
        if graph := self._isolate_fewest(check, isolated, SMALLEST, is_strict=False):
            return graph, False
        raise self._refusal(self._first_failing(check, is_strict=False)[0])

    def _isolate_fewest(
        self, check: StreamCheck, known: set[Node], schedule: Schedule, is_strict: bool
    ) -> RegionGraph | None:
        """Return a correct graph that isolates the `known` nodes and few others, if any does."""
        nodes, stop = check.region.nodes, len(check.region.nodes)
        needed = frozenset(known)

        @functools.cache
        def attempt(isolated: frozenset[Node]) -> RegionGraph | None:
            return self._attempt(check, set(isolated), schedule, is_strict)

        def suffices(count: int) -> bool:
            return bool(attempt(needed.union(nodes[:count])))

        if not attempt(needed) and not attempt(needed.union(nodes)):
            return None
        for _ in range(_MOST_SEARCHES):
            if attempt(needed):
                return attempt(needed)
            # The shortest prefix that suffices ends in a node that must be isolated.
            stop = bisect.bisect_left(range(stop), True, key=suffices) - 1
            needed |= {nodes[stop]}
        return attempt(needed) or attempt(needed.union(nodes[:stop]))

    def _attempt(
        self, check: StreamCheck, isolated: set[Node], schedule: Schedule, is_strict: bool
    ) -> RegionGraph | None:
        try:
            graph = RegionGraph(check.region, self._compilation, self._system, isolated)
            compiled = graph.compile(schedule)
        except VelaError:
            return None
        return graph if check.accepts(compiled, graph.values if is_strict else None) else None

    def _first_failing(self, check: StreamCheck, is_strict: bool) -> tuple[Node, StreamCheck]:
        """Return the last node of the shortest prefix that Vela fails on, and that prefix's check.

        Bisection is needed because Vela's errors name no part of the model.
        """
        nodes = check.region.nodes

        def up_to(index: int) -> StreamCheck:
            return next(check.for_parts([_region_of(nodes[: index + 1], _positions(nodes))]))

        def fails(index: int) -> bool:
            prefix = up_to(index)
            return not self._attempt(prefix, set(prefix.region.nodes), SMALLEST_UNPACKED, is_strict)

        index = bisect.bisect_left(range(len(nodes) - 1), True, key=fails)
        return nodes[index], up_to(index)

    def _refusal(self, node: Node) -> UnsupportedError:
        operands = ", ".join(str(x.type) for x in node.inputs)
        layer = node.origin.module or node.origin.op
        return UnsupportedError(
            f"`{node.origin.op}` cannot be compiled for {self._compilation.target.name}: Vela "
            f"fails on or miscompiles its `{node.op.name}` of {operands}.\n  {node.origin}\n"
            f'  Keep it on the CPU with `ld.Quantize(..., precision={{"{layer}": "float"}})`, or '
            "change its shapes."
        )


def _parts(region: Region) -> list[Region]:
    """Split a region into parts that hold each node with its near ancestors.

    A small region is not split, and gives no parts.
    """
    nodes, positions = region.nodes, _positions(region.nodes)
    if len(nodes) <= 2 * _NODES_OF_A_PART:
        return []
    parts = []
    for start in range(0, len(nodes), _NODES_OF_A_PART):
        members = set(nodes[start : start + _NODES_OF_A_PART])
        for _ in range(_ANCESTOR_DEPTH):
            members |= {
                x.producer for node in members for x in node.inputs if x.producer in positions
            }
        parts.append(_region_of(members, positions))
    return parts


def _positions(nodes: Sequence[Node]) -> dict[Node, int]:
    return {node: position for position, node in enumerate(nodes)}


def _region_of(nodes: Iterable[Node], positions: dict[Node, int]) -> Region:
    """Return a region of these nodes.

    A 48-bit sum cannot leave the NPU, so its producer and its readers are always taken together.
    """
    members = set(nodes)
    members |= {x.producer for node in members for x in node.inputs if _is_48_bit_sum(x.producer)}
    members |= {user for node in members if _is_48_bit_sum(node) for user in node.output.users}
    return Region.around(sorted(members & positions.keys(), key=positions.__getitem__))


def _is_48_bit_sum(node: Node | None) -> TypeGuard[Node]:
    return bool(
        node and node.op.qualified_name.startswith("integer") and node.output.dtype == torch.int64
    )
