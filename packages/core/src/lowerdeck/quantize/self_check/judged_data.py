"""Chooses the calls on which a compile checks its result, within a budget of time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Node, ops
from lowerdeck.quantize.calibration.batches import batches_by_method, checked_batch, graph_inputs
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.self_check import examples
from lowerdeck.quantize.self_check.checking import Check, Trial

_CALLS_TO_CONFIRM = 16
_LONGEST_STREAM = 1024
_QUICK_WORK = 100
"""The budget for the first check, in the time of one small node."""
MOST_WORK = 50_000
"""The budget for a repeated stream, in the time of one small node."""
ARITHMETIC_OF_A_NODE = 1_000_000
"""How many multiply-accumulates take the interpreter as long as one small node."""


class JudgedData:
    """The calibration batches and the examples of each method, and the checks made of them."""

    def __init__(self, options: Quantize, first: Trial) -> None:
        self.first = first
        self.graphs = {name: each.graph for name, each in first.simulations.items()}
        self.has_state = any(graph.states for graph in self.graphs.values())
        stored = batches_by_method(options.calibration, list(self.graphs))
        self.batches: Mapping[str, Sequence[Any]] = {name: list(x) for name, x in stored.items()}
        self.examples = self._real_examples()

    def to_calls(self, name: str, batches: Iterable[Any]) -> list[examples.Call]:
        """Return a method's batches as the inputs of its graph."""
        ports = self.first.simulations[name].ports
        return [graph_inputs(ports, checked_batch(ports, batch)) for batch in batches]

    def spread(self, name: str) -> list[examples.Call]:
        """Return some calls from all over a method's calibration data."""
        batches = self.batches.get(name, [])
        return self.to_calls(name, batches[:: len(batches) // _CALLS_TO_CONFIRM + 1])

    def _real_examples(self) -> dict[str, examples.Call]:
        """Return each method's example, unless it is a placeholder or one of the batches."""
        found = {}
        for name, flat in self.first.examples.items():
            try:
                (call,) = self.to_calls(name, [flat])
            except LowerdeckError:
                # An example that holds NaN only gives the shapes.
                continue
            seen = self.spread(name)
            is_known = any(all(x.equal(y) for x, y in zip(call, b, strict=True)) for b in seen)
            if not is_known and not examples.is_placeholder(call, seen):
                found[name] = call
        return found

    def work(self, name: str) -> float:
        """Estimate the time of one call, in small nodes. A clock would make compiles differ."""
        return 1 + sum(
            _steps(node) + node.arithmetic / ARITHMETIC_OF_A_NODE for node in self.graphs[name]
        )

    def _quick_count(self, name: str) -> int:
        """Return how many batches can be judged in a fraction of the time that calibrating took."""
        share = len(self.batches[name]) // 8
        affordable = min(int(_QUICK_WORK / self.work(name)), _CALLS_TO_CONFIRM)
        return max(min(share, _LONGEST_STREAM if self.has_state else 4), affordable, 1)

    def _thorough_count(self, name: str) -> int:
        affordable = min(int(MOST_WORK / 8 / self.work(name)), _LONGEST_STREAM)
        most = affordable if self.has_state else min(affordable, _CALLS_TO_CONFIRM)
        return max(most, self._quick_count(name), 4)

    def quick_check(self) -> Check:
        """Return a check that takes a fraction of the time that calibrating took."""
        return self._check(self._quick_count)

    def thorough_check(self) -> Check:
        """Return a check on enough calls to tell a broken result from an unlucky one."""
        return self._check(self._thorough_count)

    def _check(self, count: Callable[[str], int]) -> Check:
        """Return a check on the last batches, or if the model has state, on the first."""
        chosen = {
            name: batches[: count(name)] if self.has_state else batches[-count(name) :]
            for name, batches in self.batches.items()
        }
        calls = {name: self.to_calls(name, batches) for name, batches in chosen.items()}
        return Check(self.first, calls, self.examples)


def _steps(node: Node) -> int:
    """Return how many small nodes the interpreter runs for one: a few for each time step."""
    if node.body:
        return node.inputs[0].type.max_shape[0] * sum(map(_steps, node.body))
    is_recurrent = node.op in (ops.lstm, ops.gru, ops.rnn)
    return 4 * node.output.type.max_shape[0] if is_recurrent else 1
