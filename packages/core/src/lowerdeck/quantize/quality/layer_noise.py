"""Finds the layers that add quantization noise, by running a float graph beside its simulation."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lowerdeck.ir import Graph, Node, Port, Quantization, Value, ops, run_graph, run_node
from lowerdeck.ir.dims import Bindings
from lowerdeck.ir.inference import selects
from lowerdeck.ir.interpreter import apply
from lowerdeck.ir.op import Attrs
from lowerdeck.quantize.calibration.batches import graph_inputs
from lowerdeck.quantize.calibration.histogram import HUGE
from lowerdeck.quantize.quality.allowances import masked_elements

_SELECTING = (ops.define_size, ops.nonzero)
"""A simulation keeps the float run's selections, so that its tensors can be compared with those."""


@dataclass(frozen=True)
class LayerNoise:
    """The quantization noise of one layer, and where the layer is in the model."""

    op: str
    module: str
    source: str
    code: str
    snr_db: float
    """The signal-to-noise ratio from this layer's own rounding alone, given exact inputs."""
    cumulative_snr_db: float
    """The signal-to-noise ratio of the layer's result, with the noise of all earlier layers."""


@dataclass(frozen=True)
class Recipe:
    """How one node of the float graph was quantized."""

    operands: Sequence[Value]
    result: Quantization | None
    attrs: Attrs
    is_measured_at_user: bool
    """Whether the node's noise is measured at the result of its only user.

    That is needed if the node's range clips values that the user discards, as a ReLU does.
    """


class _Measured(NamedTuple):
    """The result of one node in each of its runs, exactly and with only its own rounding."""

    cause: Node
    exact: list[torch.Tensor]
    alone: list[torch.Tensor]


def decibels(relative_error: float) -> float:
    """Return the signal-to-noise ratio that a relative error amounts to."""
    return -20 * math.log10(relative_error) if relative_error else math.inf


@dataclass(frozen=True)
class Simulation:
    """A float graph, with the recipes by which any of its nodes can be rounded as if quantized."""

    graph: Graph
    ports: Sequence[Port]
    outputs: Sequence[Port]
    recipes: Mapping[Node, Recipe]

    @functools.cached_property
    def scores(self) -> set[str]:
        """The outputs that the graph confines to the range from -1 to 1, as a sigmoid does."""
        pairs = zip((port for port in self.outputs if port.type), self.graph.outputs, strict=True)
        return {port.name for port, y in pairs if _is_score(y)}

    @torch.no_grad()
    def layer_noise(self, inputs: Sequence[Any]) -> list[LayerNoise]:
        """Return each layer that adds noise in one call from the initial state, worst first.

        A layer in a loop is measured over all steps, and one in an untaken branch is left out.
        """
        measured, selected = self._own_noise(graph_inputs(self.ports, inputs))
        noisy: dict[Node, list[torch.Tensor]] = {node: [] for node in measured}

        def keep(node: Node, results: list[torch.Tensor]) -> None:
            if node in noisy:
                noisy[node].append(results[0])

        def evaluate(
            node: Node, given: Sequence[torch.Tensor], bindings: Bindings
        ) -> list[torch.Tensor]:
            return selected.get(node) or self._simulate(node, given, bindings)

        run_graph(self.graph, graph_inputs(self.ports, inputs), None, keep, evaluate)
        found = []
        for node, (cause, exact, alone) in measured.items():
            if (own := _over_runs(alone, exact)) < math.inf:
                origin, total = cause.origin, _over_runs(noisy[node], exact)
                name = cause.op.name if origin.is_part or not origin.op else origin.op
                code = origin.frame.code if origin.frame else ""
                found.append(LayerNoise(name, origin.module, origin.source, code, own, total))
        return sorted(found, key=lambda layer: layer.snr_db)

    def _own_noise(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[dict[Node, _Measured], dict[Node, list[torch.Tensor]]]:
        """Run the float graph, and round each quantized node alone on its exact operands.

        The results of the method's selections are returned too.
        """
        selected: dict[Node, list[torch.Tensor]] = {x: [] for x in self.graph if x.op in _SELECTING}
        measured: dict[Node, _Measured] = {}
        unmeasured: dict[Value, tuple[Node, torch.Tensor]] = {}

        def evaluate(
            node: Node, given: Sequence[torch.Tensor], bindings: Bindings
        ) -> list[torch.Tensor]:
            exact = run_node(node, given, bindings)
            if node in selected:
                selected[node] = exact
            if not (recipe := self.recipes.get(node)):
                return exact
            cause = next((unmeasured[x][0] for x in node.inputs if x in unmeasured), node)
            pairs = zip(node.inputs, given, strict=True)
            operands = [unmeasured[x][1] if x in unmeasured else tensor for x, tensor in pairs]
            alone = self._simulate(node, operands, bindings)[0]
            if recipe.is_measured_at_user:
                unmeasured[node.output] = cause, alone
            else:
                runs = measured.setdefault(node, _Measured(cause, [], []))
                runs.exact.append(exact[0])
                runs.alone.append(alone)
            return exact

        run_graph(self.graph, tensors, evaluate=evaluate)
        return measured, selected

    @torch.no_grad()
    def output_noise(
        self,
        tensors: Sequence[torch.Tensor],
        groups: Sequence[Collection[Node]],
        noise: Callable[[torch.Tensor, torch.Tensor], float],
    ) -> list[float]:
        """Return the sum of the outputs' `noise` with each group of nodes alone quantized.

        `tensors` are one call's inputs, in the graph's own layout.
        """
        known: dict[Node, tuple[Sequence[torch.Tensor], list[torch.Tensor]]] = {}
        outer = {node for node in self.graph if not node.subgraphs}
        other_rows: list[float] = []

        def evaluate(
            group: Collection[Node], node: Node, given: Sequence[torch.Tensor], bindings: Bindings
        ) -> list[torch.Tensor]:
            if node in known and node.op in _SELECTING:
                other_rows.append(_share_of_other_rows(node, given[0], *known[node]))
                return known[node][1]
            if node in group or node.op is ops.check:
                return self._simulate(node, given, bindings)
            # Only what a group changes is computed again.
            if node in known and all(map(operator.is_, given, known[node][0])):
                return known[node][1]
            results = run_node(node, given, bindings)
            if node in outer:
                known.setdefault(node, (given, results))
            return results

        def run(group: Collection[Node]) -> list[torch.Tensor]:
            pairs = zip(self.graph.inputs, tensors, strict=True)
            inputs = [tensor.clone() if x in self.graph.updates else tensor for x, tensor in pairs]
            return run_graph(self.graph, inputs, evaluate=functools.partial(evaluate, group))

        exact, noises = run(()), []
        for group in groups:
            other_rows.clear()
            pairs = zip(run(group), exact, strict=True)
            noises.append(sum(noise(y, z) for y, z in pairs if not y.equal(z)) + sum(other_rows))
        return noises

    def _simulate(
        self, node: Node, given: Sequence[torch.Tensor], bindings: Bindings
    ) -> list[torch.Tensor]:
        if node.op is ops.check:
            # The check held in the float run, and noise must not make the measurement fail.
            return [torch.tensor(True)]
        if not (recipe := self.recipes.get(node)):
            return apply(node.op, given, node.attrs, bindings)
        operands = [
            _rounded(x, operand.quant) if operand.real_data is None else operand.real_data
            for x, operand in zip(given, recipe.operands, strict=True)
        ]
        results = apply(node.op, operands, recipe.attrs, bindings)
        return [_rounded(y, recipe.result) for y in results]


def _is_score(value: Value) -> bool:
    """Return whether a value's elements are results of a bounded function, or means of those."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer
        if node and node.op in (ops.sigmoid, ops.softmax, ops.tanh):
            continue
        if not node or not (selects(node.op) or node.op in (ops.mean, ops.avg_pool)):
            return False
        operands = {x for x in node.inputs if x.dtype.is_floating_point and not x.is_constant}
        pending += operands - seen
        seen |= operands
    return True


def _share_of_other_rows(
    node: Node,
    operand: torch.Tensor,
    operands: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
) -> float:
    """Return the share of a selection that noise in its mask would have changed.

    `operands` and `results` are those of the float run.
    """
    if node.op is not ops.nonzero:
        return 0.0
    return int((operand != operands[0]).sum()) / max(len(results[0]), 1)


def _rounded(tensor: torch.Tensor, quant: Quantization | None) -> torch.Tensor:
    if quant and tensor.is_floating_point():
        return quant.dequantize(quant.quantize(tensor))
    return tensor


def _over_runs(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """Return the signal-to-noise ratio over the runs of a node that both sides have in common.

    It is 0 dB if they have none, because noise has sent the call down another path.
    """
    pairs = [(x, y) for x, y in zip(actual, expected, strict=False) if x.shape == y.shape]
    if len(pairs) <= 1:
        return signal_to_noise(*pairs[0]) if pairs else 0.0
    ours, theirs = (torch.cat([x.flatten() for x in side]) for side in zip(*pairs, strict=True))
    return signal_to_noise(ours, theirs)


def signal_to_noise(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the signal-to-noise ratio in decibels, over the finite elements that are no masks."""
    counts = expected.double().abs() < HUGE
    if (is_mask := masked_elements(expected)) is not None:
        counts &= ~is_mask
    actual, expected = actual[counts].double(), expected[counts].double()
    return decibels(float((actual - expected).norm() / (expected.norm() or 1.0)))
