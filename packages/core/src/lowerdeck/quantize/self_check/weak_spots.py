"""Finds the structures that 8 bits are known to break: unlike ranges joined, and slow state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from lowerdeck.ir import Graph, Node, Trait, Value, ops
from lowerdeck.quantize.selection import is_float32

_UNLIKE_AT_OUTPUT = 10
"""The ratio of two joined ranges at which the smaller is left with under 5 of its 8 bits."""
_UNLIKE_INSIDE = 64
"""The ratio that counts inside a model, where a float operator would also cost conversions."""
_SLOW_GAIN = 0.96
"""8-bit state that keeps more than this share of itself stops over 5% short of where it tends."""
_ROUNDING = 1e-7


@dataclass(frozen=True)
class UnlikeConcat:
    """A concatenation whose parts have very different ranges, and are later read separately."""

    nodes: list[Node]
    """The concatenation, and the data movement that carries its result until it is split."""
    ratio: float


@dataclass(frozen=True)
class SlowState:
    """State that each call multiplies by a factor near 1, as a running average or a sum does."""

    name: str
    nodes: list[Node]
    """The nodes on the way from the state to its next value."""
    gain: float

    @property
    def time_constant(self) -> int:
        """The number of calls in which the state forgets two thirds of its past. For a sum, 0."""
        return 0 if self.gain > 1 - _ROUNDING else math.ceil(1 / (1 - self.gain))


def unlike_concats(graph: Graph, peaks: Mapping[Value, float]) -> Iterator[UnlikeConcat]:
    """Yield the unlike concatenations, given the greatest magnitude of each of their operands."""
    for node in graph.all_nodes():
        if node.op is not ops.concat:
            continue
        sizes = [peak for x in node.inputs if (peak := peaks.get(x))]
        if not sizes or (ratio := max(sizes) / min(sizes)) < _UNLIKE_AT_OUTPUT:
            continue
        carriers = [node]
        for carrier in carriers:
            if carrier.op is not ops.slice:
                carriers += [n for n in carrier.output.users if _moves(n) and n not in carriers]
        is_returned = any(each.output in graph.outputs for each in carriers)
        is_split = any(each.op is ops.slice for each in carriers)
        if is_returned or (is_split and ratio >= _UNLIKE_INSIDE):
            yield UnlikeConcat(carriers, ratio)


def _moves(node: Node) -> bool:
    return Trait.MOVEMENT in node.op.traits and is_float32(node.output)


def slow_states(graph: Graph) -> Iterator[SlowState]:
    """Yield each float state whose update is linear in it, with a factor near 1."""
    for value, state in graph.states.items():
        gain = own_gain(graph, value) if is_float32(value) else 0.0
        if _SLOW_GAIN < gain < 1 + _ROUNDING:
            loop = state_loop(graph, value)
            # State that is only kept or replaced is rounded once, and its error does not grow.
            if any(node.op in (ops.add, ops.sub, ops.mul, ops.div) for node in loop):
                yield SlowState(state.name, loop, gain)


def own_gain(graph: Graph, state: Value) -> float:
    """Return the largest factor by which a state enters its next value, through constants alone."""
    gains = {state: torch.ones((), dtype=torch.float64)}
    for node in state_loop(graph, state):
        known = [gains.get(x) for x in node.inputs]
        found = [gain for gain in known if gain is not None]
        constant = next((x.data for x in node.inputs if x.data is not None), None)
        if not found:
            continue
        if node.op in (ops.add, ops.sub):
            left, right = (torch.zeros(()) if gain is None else gain for gain in known)
            gains[node.output] = node.op.reference(left.double(), right.double())
        elif node.op is ops.mul and constant is not None:
            gains[node.output] = found[0] * constant
        elif node.op is ops.div and node.inputs[1].is_constant and constant is not None:
            gains[node.output] = found[0] / constant
        elif node.op in (ops.reshape, ops.transpose, ops.where, ops.maximum, ops.clamp):
            flat = torch.cat([gain.flatten() for gain in found])
            gains[node.output] = flat[flat.abs().argmax()]
    gain = gains.get(graph.updates.get(state, state))
    return float(gain.abs().max()) if gain is not None and gain.numel() else 0.0


def state_loop(graph: Graph, state: Value) -> list[Node]:
    """Return the nodes that depend on a state, and on which its next value depends, in order."""
    after, nodes = {state}, []
    for node in graph:
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
            nodes.append(node)
    before, loop = {graph.updates.get(state, state)}, []
    for node in reversed(nodes):
        if not before.isdisjoint(node.outputs):
            before.update(node.inputs)
            loop.append(node)
    return loop[::-1]
