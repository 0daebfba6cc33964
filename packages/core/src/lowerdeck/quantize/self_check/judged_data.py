"""Chooses the calls on which a compile checks its result, within a budget of time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Node, ops
from lowerdeck.quantize.calibration.batches import batches_by_method, without_glitches
from lowerdeck.quantize.calibration.held_out import held_out_count
from lowerdeck.quantize.quality.replay import Call, to_calls
from lowerdeck.quantize.self_check import examples
from lowerdeck.quantize.self_check.checking import Check
from lowerdeck.quantize.self_check.stand_ins import stand_in
from lowerdeck.quantize.trials import Trial

_CALLS_TO_CONFIRM = 16
_QUICK_CALLS, _QUICK_STREAM = 4, 128
_QUICK_WORK = 100
"""The budget for the first check, in the time of one small node."""
ARITHMETIC_OF_A_NODE = 1_000_000
"""How many multiply-accumulates take the interpreter as long as one small node."""


class JudgedData:
    """The calibration batches and the examples of each method, and the checks made of them."""

    def __init__(self, first: Trial) -> None:
        self.first, self.graphs = first, first.float_graphs
        self.has_state = any(graph.states for graph in self.graphs.values())
        stored = batches_by_method(first.plan.options.calibration, list(self.graphs))
        self.batches: Mapping[str, Sequence[Any]] = {name: list(x) for name, x in stored.items()}
        self.examples = self._judged_examples()

    def held_out(self, check: Check) -> int:
        """Return how many of a check's calls it takes as unseen by calibration."""
        return sum(
            min(held_out_count(len(self.batches[name])), len(calls))
            for name, calls in check.batches.items()
        )

    @property
    def stream_length(self) -> int:
        """The number of batches of all methods."""
        return sum(map(len, self.batches.values()))

    def to_calls(self, name: str, batches: Iterable[Any]) -> list[Call]:
        """Return a method's batches as the inputs of its graph."""
        return to_calls(self.first.simulations[name].ports, batches)

    def spread(self, name: str) -> list[Call]:
        """Return some calls from all over a method's calibration data."""
        batches = self.batches.get(name, [])
        return self.to_calls(name, batches[:: len(batches) // _CALLS_TO_CONFIRM + 1])

    def work(self, name: str) -> float:
        """Estimate the time of one call, in small nodes. A clock would make compiles differ."""
        return 1 + sum(
            _steps(node) + node.arithmetic / ARITHMETIC_OF_A_NODE for node in self.graphs[name]
        )

    def quick_check(self) -> Check:
        """Return a check that takes a fraction of the time that calibrating took."""
        return self._check(self._quick_count)

    def thorough_check(self) -> Check:
        """Return a check on the whole stream, or on enough calls to rule out bad luck."""
        if self.has_state:
            return self._check(lambda name: len(self.batches[name]))
        return self._check(lambda name: max(self._affordable(name, 64 * _QUICK_WORK), _QUICK_CALLS))

    def _quick_count(self, name: str) -> int:
        share = min(len(self.batches[name]) // 8, _QUICK_STREAM if self.has_state else _QUICK_CALLS)
        return max(share, self._affordable(name, _QUICK_WORK), 1)

    def _affordable(self, name: str, budget: float) -> int:
        return min(int(budget / self.work(name)), _CALLS_TO_CONFIRM)

    def _check(self, count: Callable[[str], int]) -> Check:
        calls = {name: self._chosen_calls(name, count(name)) for name in self.batches}
        return Check(self.first, calls, self.examples)

    def _chosen_calls(self, name: str, count: int) -> list[Call]:
        """Return the last calls, which are the held-out ones, or of a stream, both its ends."""
        batches = self.batches[name]
        if not self.has_state:
            # One huge batch would hide that the others are left with no steps.
            return without_glitches(self.to_calls(name, batches[-_CALLS_TO_CONFIRM:]))[-count:]
        if count < len(batches):
            batches = [*batches[: (count + 1) // 2], *batches[len(batches) - count // 2 :]]
        return self.to_calls(name, batches)

    def _judged_examples(self) -> dict[str, Call]:
        """Return each method's example, unless it is a placeholder or one of the batches.

        A method with no batches and only a placeholder gets made-up inputs.
        """
        found = {}
        for name, flat in self.first.examples.items():
            try:
                (call,) = self.to_calls(name, [flat])
            except LowerdeckError:
                # An example that holds NaN only gives the shapes.
                continue
            if not (seen := self.spread(name)):
                found[name] = stand_in(self.graphs[name], call)
            elif not examples.is_among(call, seen) and not examples.is_placeholder(call, seen):
                found[name] = call
        return found


def _steps(node: Node) -> int:
    """Return how many small nodes the interpreter runs for one: a few for each time step."""
    if node.subgraphs:
        return ops.most_runs(node) * sum(_steps(x) for graph in node.subgraphs for x in graph)
    is_recurrent = node.op in (ops.lstm, ops.gru, ops.rnn)
    return 4 * node.output.type.max_shape[0] if is_recurrent else 1
