"""Where quantization noise comes from, found by running the float graph beside its simulation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.ir import Graph, Node, Port, Quantization, Value, bind_symbols
from lowerdeck.ir.interpreter import apply
from lowerdeck.ir.op import Attrs
from lowerdeck.quantize.calibration import graph_inputs
from lowerdeck.quantize.ranges import MASK_FLOOR


@dataclass(frozen=True)
class LayerNoise:
    op: str
    module: str
    source: str
    code: str
    snr_db: float
    """Signal to noise from this layer's own rounding, were its inputs exact."""
    cumulative_snr_db: float
    """Signal to noise at its result, with the noise of all earlier layers."""


@dataclass(frozen=True)
class Recipe:
    """How one node of the float graph was quantized."""

    operands: Sequence[Value]
    result: Quantization | None
    attrs: Attrs
    is_measured_later: bool
    """Its range leaves out what its only user discards, so only that user's result is telling."""


def decibels(relative_error: float) -> float:
    return -20 * math.log10(relative_error) if relative_error else math.inf


@dataclass(frozen=True)
class Simulation:
    graph: Graph
    ports: Sequence[Port]
    recipes: Mapping[Node, Recipe]

    @torch.no_grad()
    def layer_noise(self, inputs: Sequence[Any]) -> list[LayerNoise]:
        """Each layer that adds noise in one call from the initial state, worst first."""
        graph, tensors = self.graph, graph_inputs(self.ports, inputs)
        bindings = bind_symbols((value.type for value in graph.inputs), tensors)
        exact = dict(zip(graph.inputs, tensors, strict=True))
        exact |= {value: state.initial for value, state in graph.states.items()}
        exact |= {value: value.data for value in graph.constants() if value.data is not None}
        noisy = dict(exact)
        unmeasured: dict[Value, tuple[Node, torch.Tensor]] = {}
        found = []

        def simulate(node: Node, given: list[torch.Tensor]) -> list[torch.Tensor]:
            if not (recipe := self.recipes.get(node)):
                return apply(node.op, given, node.attrs, bindings)
            operands = [
                _rounded(x, twin.quant) if twin.real_data is None else twin.real_data
                for x, twin in zip(given, recipe.operands, strict=True)
            ]
            results = apply(node.op, operands, recipe.attrs, bindings)
            return [_rounded(y, recipe.result) for y in results]

        for node in graph:
            results = apply(node.op, [exact[x] for x in node.inputs], node.attrs, bindings)
            exact.update(zip(node.outputs, results, strict=True))
            noisy.update(
                zip(node.outputs, simulate(node, [noisy[x] for x in node.inputs]), strict=True)
            )
            if not (recipe := self.recipes.get(node)):
                continue
            cause = next((unmeasured[x][0] for x in node.inputs if x in unmeasured), node)
            alone = simulate(
                node, [unmeasured[x][1] if x in unmeasured else exact[x] for x in node.inputs]
            )[0]
            if recipe.is_measured_later:
                unmeasured[node.output] = cause, alone
            elif (own := _snr(alone, results[0])) < math.inf:
                origin, total = cause.origin, _snr(noisy[node.output], results[0])
                name = cause.op.name if origin.is_piece or not origin.op else origin.op
                code = origin.frame.code if origin.frame else ""
                found.append(LayerNoise(name, origin.module, origin.source, code, own, total))
        return sorted(found, key=lambda layer: layer.snr_db)


def _rounded(tensor: torch.Tensor, quant: Quantization | None) -> torch.Tensor:
    is_quantized = quant and tensor.is_floating_point()
    return quant.dequantize(quant.quantize(tensor)) if quant and is_quantized else tensor


def _snr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    counts = expected.double().isfinite() & (expected.double() > MASK_FLOOR)
    actual, expected = actual[counts].double(), expected[counts].double()
    return decibels(float((actual - expected).norm() / (expected.norm() or 1.0)))
