"""Runs the float graph over the user's batches, on torch's kernels, and records its values."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Method, Node, State, Value, dims, run_graph
from lowerdeck.ir.graph import HOLD
from lowerdeck.quantize.calibration.batches import Batches, checked_batch, graph_inputs
from lowerdeck.quantize.calibration.branches import Branches
from lowerdeck.quantize.calibration.held_out import HeldOut
from lowerdeck.quantize.calibration.histogram import Histogram
from lowerdeck.quantize.calibration.interleaving import CallInState


class ChannelMeans:
    """The mean of each channel of a layer's input."""

    def __init__(self, is_image: bool = False) -> None:
        self._is_image = is_image
        self.clear()

    def clear(self) -> None:
        self._rows, self._sums, self._squares = 0, torch.zeros(()), 0.0
        self._by_position: torch.Tensor | None = None

    def add(self, tensor: torch.Tensor) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        if self._is_image and not self._rows:
            self._by_position = tensor.sum(0)
        elif self._by_position is not None:
            has_same_size = self._by_position.shape == tensor.shape[1:]
            self._by_position = self._by_position + tensor.sum(0) if has_same_size else None
        self._rows += len(rows)
        self._sums = self._sums + rows.sum(0)
        self._squares += float(rows.norm()) ** 2

    def estimate(self) -> torch.Tensor | None:
        """Return the means, shrunk towards zero by the share that may be sampling noise.

        For images that all had one size, there is a mean for each position and channel.
        """
        if self._rows < 2:
            return None
        means = self._sums / self._rows
        signal = float(means.norm()) ** 2
        noise = (self._squares / self._rows - signal) / (self._rows - 1)
        if self._by_position is not None:
            means = self._by_position * self._by_position[..., 0].numel() / self._rows
        return means * (1 - noise / signal) if signal > max(noise, 0) else None


Observer = Histogram | ChannelMeans


@dataclass
class Observations:
    """The statistics that calibration collects, for each value that needs them."""

    histograms: dict[Value, Histogram] = field(default_factory=dict)
    means: dict[Value, ChannelMeans] = field(default_factory=dict)
    held_out: HeldOut = field(default_factory=HeldOut)
    selected_rows: Counter[Value] = field(default_factory=Counter)
    """For each value whose size depends on data, how many rows it has had in all calls together."""
    _have_seen_used_data: set[Observer] = field(default_factory=set)

    def record(
        self, values: Iterable[Value], tensors: Iterable[torch.Tensor], is_used: bool = True
    ) -> None:
        """Add one call's tensors to the statistics of their values.

        `is_used` is false for tensors that the call computes in a branch that it does not take.
        Those are recorded only provisionally, and are forgotten once a call uses the value.
        """
        for value, tensor in zip(values, tensors, strict=True):
            if value.type.depends_on_data:
                sizes = zip(value.shape, tensor.shape, strict=True)
                self.selected_rows[value] += math.prod(
                    n for size, n in sizes if dims.depends_on_data(size)
                )
            observers: list[Observer | None] = [self.histograms.get(value), self.means.get(value)]
            for observer in filter(None, observers):
                if is_used and observer not in self._have_seen_used_data:
                    self._have_seen_used_data.add(observer)
                    observer.clear()
                if is_used or observer not in self._have_seen_used_data:
                    observer.add(tensor)


def calibrate(
    method: Method,
    batches: Batches,
    observations: Observations,
    state: dict[State, torch.Tensor],
    further: Sequence[CallInState] = (),
) -> set[Graph]:
    """Run a method on each batch, and fill in `observations`. Return the nested graphs that ran.

    `state` carries over from batch to batch, and on to the next method. The `further` calls
    each start from a state of their own.
    """
    graph, branches, number = method.graph, Branches(method.graph), 0
    entered: set[Graph] = set()
    observations.record(graph.states, (held.initial for held in graph.states.values()))
    for target, value in graph.updates.items():
        if value.data is not None:
            observations.record([target], [value.data])
    for inputs, start in further:
        copies = [x.clone() for x in inputs]
        entered |= _observe_call(graph, copies, dict(start), branches, observations)
    progress = tqdm(batches, "Calibrating", batches.count, leave=False, disable=None)
    for number, batch in enumerate(progress, 1):
        try:
            inputs = graph_inputs(method.inputs, checked_batch(method.inputs, batch))
            entered |= _observe_call(graph, inputs, state, branches, observations)
            observations.held_out.end_batch(observations.histograms.values())
        except (LowerdeckError, IndexError, RuntimeError) as error:
            raise LowerdeckError(f"Calibration batch {number} cannot be used. {error}") from error
    if not number:
        raise LowerdeckError(
            "The calibration data is empty. Give a few batches of typical inputs; a generator "
            "is used up after one compile."
        )
    return entered


def _observe_call(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: dict[State, torch.Tensor],
    branches: Branches,
    observations: Observations,
) -> set[Graph]:
    """Run one call and record its values, noting those that a `where` then discards.

    The nested graphs that ran are returned.
    """
    entered: set[Graph] = set()
    outcomes = {
        value: bool(state.get(held, held.initial))
        for value, held in graph.states.items()
        if value in branches.predicates
    }
    undecided: dict[Value, torch.Tensor] = {}

    def see(values: Iterable[Value], tensors: Iterable[torch.Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if value in branches.predicates:
                outcomes[value] = bool(tensor)
            if value not in branches.conditional:
                observations.record([value], [tensor])
            elif value in observations.histograms or value in observations.means:
                # It may be a view of an input that the call goes on to write.
                undecided[value] = tensor.clone()

    def observe(node: Node, results: list[torch.Tensor]) -> None:
        entered.update(node.subgraphs if node.op is HOLD else ())
        see(node.outputs, results)

    for value, held in graph.states.items():
        # State that is stored quantized shares the histogram of its next value, which has seen it.
        written, seen = graph.updates.get(value, value), observations.histograms.get(value)
        is_seen = seen and written is not value and observations.histograms.get(written) is seen
        if held in state and not is_seen:
            observations.record([value], [state[held]])
    see(graph.inputs, inputs)
    run_graph(graph, inputs, state, observe)
    needed = branches.needed(outcomes) if undecided else set()
    for value, tensor in undecided.items():
        observations.record([value], [tensor], value in needed)
    return entered
