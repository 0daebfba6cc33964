"""The two passes that quantize a module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Compilation, Floats, Target
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.methods import by_method
from lowerdeck.frontend.pt2e import Prequantized
from lowerdeck.ir import Builder, Graph, Node, Port, State, Value, dtype_name
from lowerdeck.passes import Replacement, Rewrite, apply_rewrites
from lowerdeck.quantize.assertions import Assertions
from lowerdeck.quantize.assignment import Assignment
from lowerdeck.quantize.calibration import calibrate, graph_inputs
from lowerdeck.quantize.layer_noise import Simulation
from lowerdeck.quantize.marked import implied_scheme, marks_as, select_marked
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.precision import Precisions, all_nodes
from lowerdeck.quantize.ranges import Ranges
from lowerdeck.quantize.selection import LAYERS, Selection, is_real, select
from lowerdeck.quantize.summary import Summary, summarize

_CALLS_FOR_ASSERTIONS = 32
"""The noise in what a model asserts is measured on this many calibration batches."""


class Quantizer:
    def __init__(
        self, target: Target, options: Quantize | None, prequantized: Prequantized | None = None
    ) -> None:
        """With no `options`, a model that PT2E has quantized is taken just as it is."""
        self._follows_marks = options is None
        self._given = prequantized.constants if prequantized else {}
        if options is None and prequantized:
            options = Quantize(implied_scheme(target, prequantized))
        if not isinstance(options, Quantize):
            raise LowerdeckError(
                f'`quantize` takes `ld.Quantize("int8", calibration=batches)`, not {options!r}.'
            )
        self._options = options
        self._precisions = Precisions(target, options)
        self.scheme = scheme = self._precisions.default
        if scheme.activations and options.calibration is None and not prequantized:
            raise LowerdeckError(
                f"The scheme `{scheme.name}` needs typical inputs to choose its ranges: "
                f'`ld.Quantize("{scheme.name}", calibration=batches)`.'
            )
        self.summary: Summary | None = None
        self.simulations: dict[str, Simulation] = {}
        self._calibrated_state: dict[State, torch.Tensor] = {}
        self._ends = _end_type(target, self._precisions, options)

    def split(self, compilation: Compilation) -> None:
        """Decompose what the scheme wants in pieces, whether or not the target takes it whole."""
        compilation.scheme = scheme = self.scheme
        rewrites = scheme.policy.preparations
        for graph in compilation.module.graphs:
            _refuse_other_floats(graph)
            apply_rewrites(graph, [self._unless_float(each) for each in rewrites])
            apply_rewrites(graph, [marks_as(scheme.activations)])

    def quantize(self, compilation: Compilation) -> None:
        self._precisions.check_keys(compilation.module.graphs)
        for name, method in compilation.module.methods.items():
            method.graph = graph = self._quantized(compilation, method.graph, name)
            method.inputs = _ports(method.inputs, graph.inputs)
            method.outputs = _ports(method.outputs, list(graph.outputs))
        summary = summarize(self.scheme.name, compilation.module.graphs)
        self.summary = replace(summary, precision=dict(self._options.precision))

    def _quantized(self, compilation: Compilation, graph: Graph, name: str) -> Graph:
        """The twin of a method's graph, or with no method's name, of a loop's body."""
        method = compilation.module.methods.get(name)
        ends = self._quantized_ends(graph) if method else {}
        # A model from PT2E rounds as its file will, so its assertions need no allowance.
        assertions = Assertions(graph) if method and not self._follows_marks else None
        if self._follows_marks and self.scheme.policy.floats is Floats.NATIVE:
            selection = select_marked(
                graph, compilation.target, self.scheme, compilation.lowerings, self._given
            )
        else:
            # A file with float inputs has floats, and checks gain nothing from rounding again.
            kept_float = assertions.own_nodes if assertions and not self._ends else ()
            selection = select(graph, self._precisions, compilation.lowerings, ends, kept_float)
        if not method:
            # A loop is one node to calibration, so its steps have no ranges.
            selection.weights = {
                n: f for n, f in selection.weights.items() if n not in selection.static
            }
            selection.static = {}
        ranges = Ranges(graph, selection, self._options)
        calls_to_keep = _CALLS_FOR_ASSERTIONS if assertions and assertions.compares_floats else 0
        calls: list[list[torch.Tensor]] = []
        if method and self._options.calibration is not None:
            if selection.static or self.scheme.activations or calls_to_keep:
                batches = _batches_for(name, compilation, self._options.calibration)
                calls = calibrate(
                    method, batches, ranges.observations, self._calibrated_state, calls_to_keep
                )
        elif ranges.observations.histograms:
            value = next(iter(ranges.observations.histograms))
            place = value.producer.origin if value.producer else f"`{value.name}`"
            raise LowerdeckError(
                f"A value has to be quantized, but has no scale yet.\n  {place}\n"
                f'  Give typical inputs: `ld.Quantize("{self.scheme.name}", calibration=batches)`. '
                "Scales from PT2E are kept."
            )
        bodies = {n: self._quantized(compilation, n.body, "") for n in graph if n.body}
        search_scales = self._options.ranges == "mse"

        def assign(selection: Selection, bodies: Mapping[Node, Graph]) -> Assignment:
            return Assignment(
                graph, selection, ranges, compilation.lowerings, search_scales, bodies, self._given
            )

        if assertions and assertions.compares_floats:
            assertions.widen(ranges, selection)
            exact = assign(Selection(), {node: node.body for node in graph if node.body})
            calls = calls or _example_calls(compilation, name)
            assertions.loosen(exact, assign(selection, bodies), calls)
        assignment = assign(selection, bodies)
        if method:
            self.simulations[name] = Simulation(graph, method.inputs, assignment.recipes)
        return assignment.run()

    def _quantized_ends(self, graph: Graph) -> dict[Value, torch.dtype]:
        ends: dict[Value, torch.dtype] = {}
        if self.scheme.policy.floats is not Floats.NATIVE and self.scheme.activations:
            ends |= dict.fromkeys(graph.states, self.scheme.activations)
        if self._ends:
            ends |= dict.fromkeys((*graph.inputs, *graph.outputs), self._ends)
        return {value: dtype for value, dtype in ends.items() if is_real(value)}

    def _unless_float(self, decomposition: Rewrite) -> Rewrite:
        def split(b: Builder, node: Node) -> Replacement:
            b.inherit(node, as_part=True)
            return decomposition.function(b, node) if self._precisions.of(node) else None

        return Rewrite(decomposition.roots, split)


def _example_calls(compilation: Compilation, name: str) -> list[list[torch.Tensor]]:
    module = compilation.module
    if name != module.main_name or compilation.examples is None:
        return []
    return [graph_inputs(module.methods[name].inputs, compilation.examples)]


def _batches_for(name: str, compilation: Compilation, calibration: Any) -> Any:
    names = list(compilation.module.methods)
    if len(names) == 1 and not (isinstance(calibration, Mapping) and set(calibration) == {name}):
        return calibration
    batches = by_method("calibration", calibration, names)
    if name not in batches:
        raise LowerdeckError(f"`calibration` has no batches for the method `{name}`.")
    return batches[name]


def _end_type(target: Target, precisions: Precisions, options: Quantize) -> torch.dtype | None:
    scheme = precisions.default
    if options.io in (None, "float"):
        return (
            scheme.activations
            if scheme.policy.floats is Floats.NONE and options.io is None
            else None
        )
    dtype: torch.dtype = getattr(torch, str(options.io))
    if not scheme.activations:
        raise LowerdeckError(
            f"Integer inputs and outputs need fixed scales, and `{scheme.name}` has none. Use a "
            "static scheme such as `int8`, or leave `io` out."
        )
    if all(not s.activations or s.activations.itemsize != dtype.itemsize for s in target.schemes):
        raise UnsupportedError(
            f"The target {target.name} has no {options.io} tensors to use for `io`."
        )
    return dtype


def _refuse_other_floats(graph: Graph) -> None:
    for node in all_nodes(graph):
        if node.op in LAYERS and node.output.dtype.is_floating_point and not is_real(node.output):
            raise UnsupportedError(
                f"Quantization starts from float32, but this layer is "
                f"{dtype_name(node.output.dtype)}.\n  {node.origin}\n"
                "  Call `model.float()` before compiling or exporting."
            )


def _ports(ports: list[Port], values: list[Value]) -> list[Port]:
    quants = (value.quant for value in values)
    return [replace(p, type=p.type.quantized(next(quants))) if p.type else p for p in ports]
