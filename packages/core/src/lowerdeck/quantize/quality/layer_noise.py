"""Finds the layers that add quantization noise, by running a float graph beside its simulation."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.ir import Graph, Node, Port, Quantization, Value, ops
from lowerdeck.ir.dims import Bindings
from lowerdeck.ir.inference import selects
from lowerdeck.ir.interpreter import apply, bind_defined_size, bind_symbols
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
        """Return each layer that adds noise in one call from the initial state, worst first."""
        exact, bindings = self._run_exactly(graph_inputs(self.ports, inputs))
        noisy = dict(exact)
        unmeasured: dict[Value, tuple[Node, torch.Tensor]] = {}
        found = []

        simulate = functools.partial(self._simulate, bindings=bindings)
        for node in self.graph:
            if node.op in _SELECTING:
                continue
            noisy.update(
                zip(node.outputs, simulate(node, [noisy[x] for x in node.inputs]), strict=True)
            )
            if not (recipe := self.recipes.get(node)):
                continue
            cause = next((unmeasured[x][0] for x in node.inputs if x in unmeasured), node)
            alone = simulate(
                node, [unmeasured[x][1] if x in unmeasured else exact[x] for x in node.inputs]
            )[0]
            if recipe.is_measured_at_user:
                unmeasured[node.output] = cause, alone
            elif (own := signal_to_noise(alone, exact[node.output])) < math.inf:
                origin = cause.origin
                total = signal_to_noise(noisy[node.output], exact[node.output])
                name = cause.op.name if origin.is_part or not origin.op else origin.op
                code = origin.frame.code if origin.frame else ""
                found.append(LayerNoise(name, origin.module, origin.source, code, own, total))
        return sorted(found, key=lambda layer: layer.snr_db)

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
        exact, bindings = self._run_exactly(tensors)
        noises = []
        for group in groups:
            changed: dict[Value, torch.Tensor] = {}
            other_rows = 0.0
            for node in self.graph:
                given = [changed.get(x, exact[x]) for x in node.inputs]
                if node.op in _SELECTING:
                    other_rows += _share_of_other_rows(node, given[0], exact)
                    continue
                if node in group or node.op is ops.check:
                    results = self._simulate(node, given, bindings)
                elif any(x in changed for x in node.inputs):
                    results = apply(node.op, given, node.attrs, bindings)
                else:
                    continue
                changed.update(zip(node.outputs, results, strict=True))
            outputs = (y for y in self.graph.outputs if y in changed)
            noises.append(other_rows + sum(noise(changed[y], exact[y]) for y in outputs))
        return noises

    def _run_exactly(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[dict[Value, torch.Tensor], Bindings]:
        """Run the float graph, and return the tensor of every value, and the dynamic sizes."""
        graph = self.graph
        known = dict(zip(graph.inputs, tensors, strict=True))
        known |= {value: state.initial for value, state in graph.states.items()}
        known |= {value: value.data for value in graph.constants() if value.data is not None}
        bindings = bind_symbols((value.type for value in graph.inputs), tensors)
        for node in graph:
            results = apply(node.op, [known[x] for x in node.inputs], node.attrs, bindings)
            known.update(zip(node.outputs, results, strict=True))
            bind_defined_size(node, results, bindings)
        return known, bindings

    def _simulate(
        self, node: Node, given: list[torch.Tensor], bindings: Bindings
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
    node: Node, operand: torch.Tensor, exact: Mapping[Value, torch.Tensor]
) -> float:
    """Return the share of a selection that noise in its mask would have changed."""
    if node.op is not ops.nonzero:
        return 0.0
    return int((operand != exact[node.inputs[0]]).sum()) / max(len(exact[node.output]), 1)


def _rounded(tensor: torch.Tensor, quant: Quantization | None) -> torch.Tensor:
    if quant and tensor.is_floating_point():
        return quant.dequantize(quant.quantize(tensor))
    return tensor


def signal_to_noise(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the signal-to-noise ratio in decibels, over the finite elements that are no masks."""
    counts = expected.double().abs() < HUGE
    if (is_mask := masked_elements(expected)) is not None:
        counts &= ~is_mask
    actual, expected = actual[counts].double(), expected[counts].double()
    return decibels(float((actual - expected).norm() / (expected.norm() or 1.0)))
