"""Runs the float graph over the user's batches, on torch's kernels, and records its values."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.inputs import check_inputs
from lowerdeck.frontend.methods import by_method
from lowerdeck.ir import Graph, Method, Port, State, Value, run_graph
from lowerdeck.quantize.calibration.branches import Branches
from lowerdeck.quantize.calibration.histogram import Histogram
from lowerdeck.quantize.calibration.typical_calls import TypicalCalls

LATE_BATCHES = 2
"""How many batches, at the end of the calibration data, are held out when the result is checked."""


class ChannelMeans:
    """The mean of each channel of a layer's input."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._rows, self._sums, self._squares = 0, torch.zeros(()), 0.0

    def add(self, tensor: torch.Tensor) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        self._rows += len(rows)
        self._sums = self._sums + rows.sum(0)
        self._squares += float(rows.norm()) ** 2

    def estimate(self) -> torch.Tensor | None:
        """Return the means, shrunk towards zero by the share that may be sampling noise."""
        if self._rows < 2:
            return None
        means = self._sums / self._rows
        signal = float(means.norm()) ** 2
        noise = (self._squares / self._rows - signal) / (self._rows - 1)
        return means * (1 - noise / signal) if signal > max(noise, 0) else None


Observer = Histogram | ChannelMeans


@dataclass
class Observations:
    """The statistics that calibration collects, for each value that needs them."""

    histograms: dict[Value, Histogram] = field(default_factory=dict)
    means: dict[Value, ChannelMeans] = field(default_factory=dict)
    typical_calls: TypicalCalls = field(default_factory=TypicalCalls)
    _have_seen_used_data: set[Observer] = field(default_factory=set)
    _spans: deque[list[float]] = field(default_factory=lambda: deque(maxlen=LATE_BATCHES + 1))

    def end_batch(self) -> None:
        """Note how far the extremes of each value lie apart after a batch."""
        self._spans.append([seen.high - seen.low for seen in self.histograms.values()])

    @property
    def late_growth(self) -> float:
        """The greatest factor by which the last `LATE_BATCHES` widened a value's extremes."""
        pairs = zip(self._spans[0], self._spans[-1], strict=True) if self._spans else ()
        return max((after / (before or 1e-30) for before, after in pairs), default=1.0)

    def record(
        self, values: Iterable[Value], tensors: Iterable[torch.Tensor], is_used: bool = True
    ) -> None:
        """Add one call's tensors to the statistics of their values.

        `is_used` is false for tensors that the call computes in a branch that it does not take.
        Those are recorded only provisionally, and are forgotten once a call uses the value.
        """
        for value, tensor in zip(values, tensors, strict=True):
            observers: list[Observer | None] = [self.histograms.get(value), self.means.get(value)]
            for observer in filter(None, observers):
                if is_used and observer not in self._have_seen_used_data:
                    self._have_seen_used_data.add(observer)
                    observer.clear()
                if is_used or observer not in self._have_seen_used_data:
                    observer.add(tensor)


def batches_for(method: str, all_methods: list[str], calibration: Any) -> Iterable[Any]:
    """Return one method's batches from the user's `calibration`, which may be a dict by method."""
    batches = calibration
    if len(all_methods) > 1 or (isinstance(calibration, Mapping) and set(calibration) == {method}):
        if method not in by_method("calibration", calibration, all_methods):
            raise LowerdeckError(f"`calibration` has no batches for the method `{method}`.")
        batches = calibration[method]
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise LowerdeckError(
            f"`calibration` is a list of batches, each a tuple of inputs, not a "
            f"{type(batches).__name__}. For samples stacked in one tensor, give `samples.split(1)`."
        )
    return batches


def calibrate(
    method: Method,
    batches: Iterable[Any],
    observations: Observations,
    state: dict[State, torch.Tensor],
    calls_to_keep: int = 0,
) -> list[list[torch.Tensor]]:
    """Run a method on each batch, and fill in `observations`.

    `state` carries over from batch to batch, and on to the next method. The inputs of the first
    `calls_to_keep` calls are returned, since `batches` may be a generator.
    """
    graph, branches, number = method.graph, Branches(method.graph), 0
    kept: list[list[torch.Tensor]] = []
    observations.record(graph.states, (held.initial for held in graph.states.values()))
    for target, value in graph.updates.items():
        if value.data is not None:
            observations.record([target], [value.data])
    for number, batch in enumerate(tqdm(batches, "Calibrating", leave=False, disable=None), 1):
        try:
            given = checked_batch(method.inputs, batch)
            observations.typical_calls.add(given, bool(graph.states))
            inputs = graph_inputs(method.inputs, given)
            if number <= calls_to_keep:
                kept.append([x.clone() for x in inputs])
            _observe_call(graph, inputs, state, branches, observations)
            observations.end_batch()
        except (LowerdeckError, IndexError, RuntimeError) as error:
            raise LowerdeckError(f"Calibration batch {number} cannot be used. {error}") from error
    if not number:
        raise LowerdeckError(
            "The calibration data is empty. Give a few batches of typical inputs; a generator "
            "is used up after one compile."
        )
    return kept


def _observe_call(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: dict[State, torch.Tensor],
    branches: Branches,
    observations: Observations,
) -> None:
    """Run one call and record its values, noting which come from branches that are not taken."""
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

    see(graph.inputs, inputs)
    run_graph(graph, inputs, state, lambda node, results: see(node.outputs, results))
    needed = branches.needed(outcomes) if undecided else set()
    for value, tensor in undecided.items():
        observations.record([value], [tensor], value in needed)


def graph_inputs(ports: Sequence[Port], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Return copies of a call's tensors, in the graph's own layout and float type."""
    return [
        (x.movedim(1, -1) if port.channels_last else x).detach().to(port.type.real.dtype, copy=True)
        for port, x in zip(ports, inputs, strict=True)
        if port.type
    ]


def checked_batch(ports: Sequence[Port], batch: Any) -> list[Any]:
    """Check a batch, and return its flat inputs. It may leave out those fixed at export."""
    names = [port.name for port in ports if port.type]
    is_by_name = isinstance(batch, Mapping) and set(names) <= set(batch)
    inputs = [batch[name] for name in names] if is_by_name else pytree.tree_leaves(batch)
    if len(inputs) == len(names):
        tensors = iter(inputs)
        inputs = [next(tensors) if port.type else port.literal for port in ports]
    check_inputs([port.real for port in ports], inputs)
    for port, x in zip(ports, inputs, strict=True):
        # Minus infinity is allowed, since attention masks hold it.
        if port.type and x.is_floating_point() and not (x < torch.inf).all():
            found = "NaN" if x.isnan().any() else "infinity"
            raise LowerdeckError(f"The input `{port.name}` has {found}. Drop or repair the sample.")
    return inputs
