"""Runs the float graph over the user's batches, on torch's kernels, and watches its values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

from lowerdeck.errors import LowerdeckError
from lowerdeck.inputs import check_inputs
from lowerdeck.ir import Method, Node, Port, State, Value, run_graph
from lowerdeck.quantize.histogram import Histogram


class ChannelMeans:
    """The mean of each channel of a layer's input."""

    def __init__(self) -> None:
        self._rows, self._sums, self._squares = 0, torch.zeros(()), 0.0

    def add(self, tensor: torch.Tensor) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        self._rows += len(rows)
        self._sums = self._sums + rows.sum(0)
        self._squares += float(rows.norm()) ** 2

    def estimate(self) -> torch.Tensor | None:
        """The means, shrunk towards zero as far as they could be the noise of few samples."""
        if self._rows < 2:
            return None
        means = self._sums / self._rows
        signal = float(means.norm()) ** 2
        noise = (self._squares / self._rows - signal) / (self._rows - 1)
        return means * (1 - noise / signal) if signal > max(noise, 0) else None


@dataclass
class Observations:
    """What to watch, and once calibrated, what was seen."""

    histograms: dict[Value, Histogram] = field(default_factory=dict)
    means: dict[Value, ChannelMeans] = field(default_factory=dict)

    def record(self, values: Iterable[Value], tensors: Iterable[torch.Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if value in self.histograms:
                self.histograms[value].add(tensor)
            if value in self.means:
                self.means[value].add(tensor)


def calibrate(
    method: Method,
    batches: Iterable[Any],
    observations: Observations,
    state: dict[State, torch.Tensor],
) -> None:
    """`state` carries over from batch to batch, and on to the next method."""
    graph, number = method.graph, 0

    def observe(node: Node, results: list[torch.Tensor]) -> None:
        observations.record(node.outputs, results)

    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise LowerdeckError(
            f"`calibration` is a list of batches, each a tuple of inputs, not a "
            f"{type(batches).__name__}. For samples stacked in one tensor, give `samples.split(1)`."
        )
    observations.record(graph.states, (held.initial for held in graph.states.values()))
    for target, value in graph.updates.items():
        if value.data is not None:
            observations.record([target], [value.data])
    for number, batch in enumerate(tqdm(batches, "Calibrating", leave=False, disable=None), 1):
        try:
            inputs = graph_inputs(method.inputs, checked_batch(method.inputs, batch))
            observations.record(graph.inputs, inputs)
            run_graph(graph, inputs, state, observe)
        except (LowerdeckError, IndexError, RuntimeError) as error:
            raise LowerdeckError(f"Calibration batch {number} cannot be used. {error}") from error
    if not number:
        raise LowerdeckError(
            "The calibration data is empty. Give a few batches of typical inputs; a generator "
            "is used up after one compile."
        )


def graph_inputs(ports: Sequence[Port], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Copies of a call's tensors, in the graph's own layout."""
    return [
        (x.movedim(1, -1) if port.channels_last else x).detach().clone()
        for port, x in zip(ports, inputs, strict=True)
        if port.type
    ]


def checked_batch(ports: Sequence[Port], batch: Any) -> list[Any]:
    """A batch's flat inputs. Those that were fixed at export may be left out."""
    names = [port.name for port in ports if port.type]
    is_by_name = isinstance(batch, Mapping) and set(names) <= set(batch)
    inputs = [batch[name] for name in names] if is_by_name else pytree.tree_leaves(batch)
    if len(inputs) == len(names):
        tensors = iter(inputs)
        inputs = [next(tensors) if port.type else port.literal for port in ports]
    check_inputs(ports, inputs)
    for port, x in zip(ports, inputs, strict=True):
        # Minus infinity is how masks hide things.
        if port.type and x.is_floating_point() and not (x < torch.inf).all():
            found = "NaN" if x.isnan().any() else "infinity"
            raise LowerdeckError(f"The input `{port.name}` has {found}. Drop or repair the sample.")
    return inputs
