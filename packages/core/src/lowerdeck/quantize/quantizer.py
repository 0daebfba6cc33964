"""The passes `split` and `quantize`, which drive the quantization of a module."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from lowerdeck.backend import Compilation, Floats, Target
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.pt2e import Prequantized
from lowerdeck.ir import Builder, Graph, Method, Node, Port, State, Value, dtype_name
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.passes import Replacement, Rewrite, apply_rewrites
from lowerdeck.quantize.assertions import Assertions
from lowerdeck.quantize.boundary import io_type, quantized_boundary
from lowerdeck.quantize.calibration.batches import (
    Batches,
    batches_by_method,
    checked_batch,
    graph_inputs,
)
from lowerdeck.quantize.calibration.held_out import Limits
from lowerdeck.quantize.calibration.interleaving import CallInState, alternating_calls
from lowerdeck.quantize.calibration.masks import subtracted_mask_by_sum
from lowerdeck.quantize.calibration.observations import Observations, calibrate
from lowerdeck.quantize.calibration.ranges import Ranges
from lowerdeck.quantize.control_flow import (
    keep_open_ended_loops_in_float,
    keep_unseen_graphs_in_float,
    select_with_nested,
)
from lowerdeck.quantize.dynamic import (
    RoundedWeights,
    attention_value_weights,
    round_dynamic_layers,
)
from lowerdeck.quantize.layer_schemes import LayerSchemes
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.outliers.remedies import Calibrated, Outliers
from lowerdeck.quantize.prequantized.scales import (
    implied_scheme,
    match_signedness,
    select_prequantized,
)
from lowerdeck.quantize.quality.layer_noise import Simulation
from lowerdeck.quantize.rare_selections import keep_rare_selections_in_float
from lowerdeck.quantize.rebuilding import Rebuilder
from lowerdeck.quantize.selection import Selection, is_float32, select
from lowerdeck.quantize.self_check.raising import Raised, node_keys, widened_boundary
from lowerdeck.quantize.summary import Mend, Summary, summarize
from lowerdeck.quantize.tables import split_row_scales

_CALLS_FOR_ASSERTIONS = 32
"""The noise in the values that a model asserts on is measured on this many calibration batches."""


@dataclass(frozen=True)
class Adjustments:
    """What the compile's check has changed about a quantization, beyond its options."""

    raised: Raised = field(default_factory=dict)
    headroom: bool = False
    """Whether each range is extended by as much as the last calibration batches extended it."""
    mends: Sequence[Mend] = ()
    """The report's account of these changes, and of those to the options."""


class Quantizer:
    """The quantization of one compilation. With no `options`, it keeps what PT2E has decided."""

    def __init__(
        self,
        target: Target,
        options: Quantize | None,
        prequantized: Prequantized | None = None,
        adjustments: Adjustments | None = None,
    ) -> None:
        self._adjustments = adjustments or Adjustments()
        self._mends: list[Mend] = []
        self._ranges: list[Ranges] = []
        self._follows_pt2e = options is None
        self._is_prequantized = prequantized is not None
        self._given = prequantized.constants if prequantized else {}
        if options is None and prequantized:
            options = Quantize(implied_scheme(target, prequantized))
        if not isinstance(options, Quantize):
            raise LowerdeckError(
                f'`quantize` takes `ld.Quantize("int8", calibration=batches)`, not {options!r}.'
            )
        self.options = options
        self.schemes = LayerSchemes(target, options)
        self.scheme = scheme = self.schemes.default
        if scheme.activations and options.calibration is None and not prequantized:
            raise LowerdeckError(
                f"The scheme `{scheme.name}` needs typical inputs to choose its ranges: "
                f'`ld.Quantize("{scheme.name}", calibration=batches)`.'
            )
        self.summary: Summary | None = None
        self.simulations: dict[str, Simulation] = {}
        self._calibrated_state: dict[State, torch.Tensor] = {}
        self._batches: dict[str, Batches] = {}
        self._alternating_calls: Mapping[str, Sequence[CallInState]] = {}
        self._rounded: RoundedWeights = {}
        self._earlier: Quantizer | None = None
        self._has_moved_limits = False
        self._value_weights: set[Value] = set()
        self._io_type = io_type(target, scheme, options)

    def reuse_rounded_weights(self, earlier: "Quantizer") -> None:
        """Start from the dynamic layers' weights as a finished run with equal options rounded them.

        Error feedback takes minutes, and no adjustment changes its result. It edits the float
        graphs too, so those are reused with it, unless their assertions have been loosened since.
        """
        self._earlier = None if earlier._has_moved_limits else earlier

    def held_out_limits(self) -> Limits:
        """Return where values would saturate, had calibration not seen its last batches."""
        return {
            quant: ends for each in self._ranges for quant, ends in each.held_out_limits().items()
        }

    def split(self, compilation: Compilation) -> None:
        """Apply the policy's `preparations` to the nodes that will be quantized."""
        compilation.scheme = self.scheme
        # Attention is still whole here, and is decomposed before the weights are rounded.
        self._value_weights = attention_value_weights(compilation.module.graphs)
        preparations = list(map(self._only_if_quantized, self.scheme.policy.preparations))
        preparations += [subtracted_mask_by_sum] if self.scheme.activations else []
        for method in () if self._is_prequantized else compilation.module.methods.values():
            if mend := keep_open_ended_loops_in_float(method.graph, self.schemes):
                self._mends.append(mend)
        for graph in compilation.module.graphs:
            _refuse_other_float_types(graph)
            apply_rewrites(graph, preparations)
            apply_rewrites(graph, [match_signedness(self.scheme.activations)])

    def quantize(self, compilation: Compilation) -> None:
        """Replace each method's graph by its quantized counterpart."""
        self.schemes.check_keys(compilation.module.graphs)
        if self.options.calibration is not None:
            names = list(compilation.module.methods)
            self._batches = batches_by_method(self.options.calibration, names)
            self.options = replace(self.options, calibration=self._batches)
        if self.scheme.is_dynamic and not self._is_prequantized:
            self._round_dynamic_layers(compilation)
        if self.scheme.activations:
            self._alternating_calls = alternating_calls(compilation.module, self._batches)
        outliers = Outliers(compilation, self.schemes, self.options)
        for name, method in compilation.module.methods.items():
            method.graph = graph = self._quantize_method(compilation, name, outliers)
            method.inputs = _quantized_ports(method.inputs, graph.inputs)
            method.outputs = _quantized_ports(method.outputs, list(graph.outputs))
        expects_integers = self.scheme.policy.floats is Floats.NONE and self._io_type is not None
        graphs = [method.graph for method in compilation.module.methods.values()]
        summary = summarize(self.scheme.name, graphs, expects_integers)
        mends = [*self._mends, *self._adjustments.mends]
        summary = replace(summary, outliers=outliers.remedies(), mends=mends)
        self.summary = replace(summary, precision=dict(self.options.precision))
        for graph in compilation.module.graphs:
            split_row_scales(graph)

    def _round_dynamic_layers(self, compilation: Compilation) -> None:
        if not self._earlier:
            self._rounded = round_dynamic_layers(
                compilation, self.schemes, self.options, self._value_weights
            )
            return
        self._rounded = self._earlier._rounded
        for name, method in compilation.module.methods.items():
            method.graph = self._earlier.simulations[name].graph

    def _quantize_method(self, compilation: Compilation, name: str, outliers: Outliers) -> Graph:
        method = compilation.module.methods[name]
        graph = method.graph
        # A model from PT2E already rounds as its file will, so its assertions need no slack.
        assertions = None if self._follows_pt2e else Assertions(graph)
        # A file with float inputs can compute in float, so its checks are left unquantized.
        kept_float = assertions.check_only_nodes if assertions and not self._io_type else set()
        boundary = self._raise(name, graph, quantized_boundary(graph, self.scheme, self._io_type))
        selection = self._select(compilation, graph, boundary, kept_float)
        ranges = Ranges(graph, selection, self.options)
        if self.options.calibration is None:
            self._refuse_missing_scales(ranges)
        elif selection.static or self.scheme.activations:
            if name not in self._batches:
                raise LowerdeckError(f"`calibration` has no batches for the method `{name}`.")
            batches, state_before = self._batches[name], dict(self._calibrated_state)
            further = self._alternating_calls.get(name, ())

            def observe(watched: Observations) -> object:
                return calibrate(method, batches, watched, dict(state_before), further)

            state = self._calibrated_state
            entered = calibrate(method, batches, ranges.observations, state, further)
            mends = (
                keep_unseen_graphs_in_float(graph, entered, selection),
                keep_rare_selections_in_float(graph, ranges.observations.selected_rows, selection),
            )
            if any(mends):
                self._mends += filter(None, mends)
                selection = self._select(compilation, graph, boundary, kept_float)
                ranges = Ranges(graph, selection, self.options)
                observe(ranges.observations)
            # A model that was quantized elsewhere keeps its numbers.
            if self.scheme.activations and not self._is_prequantized:
                selection, ranges = outliers.mend(
                    graph,
                    Calibrated(selection, ranges),
                    lambda: self._select(compilation, graph, boundary, kept_float),
                    observe,
                )
        self._widen_ranges(ranges)
        if assertions and assertions.compares_floats:
            self._has_moved_limits = True
            assertions.widen_ranges(ranges, selection)
            assertions.loosen_limits(
                self._rebuilder(compilation, graph, Selection(), ranges),
                self._rebuilder(compilation, graph, selection, ranges),
                self._first_calls(method, name) or _example_calls(compilation, name),
            )
        rebuilder = self._rebuilder(compilation, graph, selection, ranges)
        self.simulations[name] = Simulation(graph, method.inputs, method.outputs, rebuilder.recipes)
        return rebuilder.run()

    def _first_calls(self, method: Method, name: str) -> list[list[torch.Tensor]]:
        """Return the calls on which the noise in a method's asserted values is measured."""
        batches = itertools.islice(self._batches.get(name, ()), _CALLS_FOR_ASSERTIONS)
        return [graph_inputs(method.inputs, checked_batch(method.inputs, x)) for x in batches]

    def _raise(
        self, name: str, graph: Graph, boundary: dict[Value, torch.dtype]
    ) -> dict[Value, torch.dtype]:
        """Give the nodes that mends have raised their schemes, and return the boundary for them."""
        raised = self._adjustments.raised
        keys = node_keys(name, graph) if raised else {}
        self.schemes.raise_nodes({node: raised[key] for node, key in keys.items() if key in raised})
        return widened_boundary(graph, boundary, self.schemes.mended, self.options.io is None)

    def _widen_ranges(self, ranges: Ranges) -> None:
        """Widen the ranges for the masks that calibration never used, and for any headroom."""
        self._ranges.append(ranges)
        if self._adjustments.headroom:
            ranges.leave_headroom()
        if masks := ranges.leave_room_for_masks():
            why = "no calibration batch masks anything"
            self._mends.append(Mend.of("Left room for masked scores", why, masks))

    def _select(
        self,
        compilation: Compilation,
        graph: Graph,
        boundary: dict[Value, torch.dtype],
        kept_float: set[Node],
    ) -> Selection:
        target, lowerings = compilation.target, compilation.lowerings

        def select_own_nodes(each: Graph) -> Selection:
            if self._follows_pt2e and self.scheme.policy.floats is Floats.NATIVE:
                return select_prequantized(each, target, self.scheme, lowerings, self._given)
            return select(each, self.schemes, lowerings, boundary, kept_float)

        selection = select_with_nested(graph, self.scheme, select_own_nodes)
        return replace(selection, rounded=self._rounded)

    def _rebuilder(
        self,
        compilation: Compilation,
        graph: Graph,
        selection: Selection,
        ranges: Ranges,
    ) -> Rebuilder:
        search_scales = self.options.ranges == "mse"
        return Rebuilder(
            graph, selection, ranges, compilation.lowerings, search_scales, self._given
        )

    def _refuse_missing_scales(self, ranges: Ranges) -> None:
        if value := next(iter(ranges.observations.histograms), None):
            place = value.producer.origin if value.producer else f"`{value.name}`"
            raise LowerdeckError(
                f"A value has to be quantized, but has no scale yet.\n  {place}\n"
                f'  Give typical inputs: `ld.Quantize("{self.scheme.name}", calibration=batches)`. '
                "The model's own scales are kept."
            )

    def _only_if_quantized(self, preparation: Rewrite) -> Rewrite:
        """Restrict a rewrite to the nodes that are to be quantized."""

        def prepare(b: Builder, node: Node) -> Replacement:
            b.inherit(node, as_part=True)
            return preparation.function(b, node) if self.schemes.scheme_for(node) else None

        return Rewrite(preparation.roots, prepare)


def _example_calls(compilation: Compilation, name: str) -> list[list[torch.Tensor]]:
    """Return the model's example inputs as a list of one call, if the method has any."""
    module = compilation.module
    if name != module.main_name or compilation.examples is None:
        return []
    return [graph_inputs(module.methods[name].inputs, compilation.examples)]


def _refuse_other_float_types(graph: Graph) -> None:
    for node in graph:
        is_float_layer = node.op in LAYERS and node.output.dtype.is_floating_point
        if is_float_layer and not is_float32(node.output):
            raise UnsupportedError(
                f"Quantization starts from float32, float16 or bfloat16, but this layer is "
                f"{dtype_name(node.output.dtype)}.\n  {node.origin}\n"
                "  Call `model.float()` before compiling or exporting."
            )


def _quantized_ports(ports: list[Port], values: list[Value]) -> list[Port]:
    """Give each tensor port the quantization of the graph's corresponding input or output."""
    quants = (value.quant for value in values)
    return [
        replace(port, type=port.type.quantized(next(quants))) if port.type else port
        for port in ports
    ]
