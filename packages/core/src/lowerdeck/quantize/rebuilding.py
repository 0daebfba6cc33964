"""Builds the quantized counterpart of a float graph, with conversions only where types differ."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

import torch

from lowerdeck.backend import LoweringTable, Scheme
from lowerdeck.ir import Builder, Graph, Node, Origin, Quantization, Trait, Value, ops
from lowerdeck.ir.graph import HOLD
from lowerdeck.ir.inference import selects
from lowerdeck.ir.nesting import copy_node, inner_inputs, passed_operands
from lowerdeck.passes import uniform
from lowerdeck.passes.heap import release_temporaries
from lowerdeck.quantize import weights
from lowerdeck.quantize.calibration.ranges import Ranges
from lowerdeck.quantize.prequantized.scales import (
    given_blocks,
    given_quantization,
    given_weight_scales,
)
from lowerdeck.quantize.quality.layer_noise import Recipe
from lowerdeck.quantize.selection import (
    Selection,
    dynamic_input_format,
    has_lowering,
    is_float32,
    is_lossless,
)

_COMPARISONS = (ops.equal, ops.not_equal, ops.less, ops.less_equal)


class Rebuilder:
    """Copies a float graph node by node, and quantizes the selected nodes on the way.

    The selection and the ranges also cover nested graphs. `given` has PT2E's quantization of
    constants. With `search_scales`, each weight's scales are chosen for the least error.
    """

    def __init__(
        self,
        source: Graph,
        selection: Selection,
        ranges: Ranges,
        lowerings: LoweringTable,
        search_scales: bool,
        given: Mapping[str, Quantization],
    ) -> None:
        self._source, self._selection, self._ranges = source, selection, ranges
        self._lowerings, self._search_scales = lowerings, search_scales
        self._given = given
        self.recipes: dict[Node, Recipe] = {}
        self._graph = Graph()
        self._b = Builder(self._graph)
        self._counterparts: dict[Value, Value] = {}
        self._conversions: dict[tuple[Value, Quantization | None], Value] = {}
        self._scales: dict[tuple[Value, Quantization], torch.Tensor] = {}

    def run(self) -> Graph:
        """Build and return the quantized graph."""
        source, graph = self._source, self._graph
        for value in (*source.inputs, *source.states):
            dtype = self._selection.boundary.get(value)
            quant = self._ranges.quantization(value, dtype) if dtype else value.quant
            self._counterparts[value] = Value(value.type.quantized(quant), name=value.name)
        graph.inputs = [self._counterparts[value] for value in source.inputs]
        graph.states = {self._counterparts[value]: state for value, state in source.states.items()}
        self._rebuild_nodes(source)
        self._b = Builder(graph, origin=Origin("output"))
        updates = {
            self._counterparts[target]: self._converted_to(value, self._counterparts[target].quant)
            for target, value in source.updates.items()
        }
        graph.set_results([self._output(value) for value in source.outputs], updates)
        graph.erase_unused()
        return graph

    def operand(self, node: Node, position: int) -> Value:
        """Return the value that the quantized graph reads for one operand of a float node."""
        recipe = self.recipes.get(node)
        return (
            recipe.operands[position] if recipe else self._converted_to(node.inputs[position], None)
        )

    def quantization(self, value: Value) -> Quantization | None:
        """Return how the quantized graph stores a value of the float graph."""
        return self._counterpart(value).quant

    def _output(self, value: Value) -> Value:
        dtype = self._selection.boundary.get(value)
        if dtype:
            return self._quantized(value, dtype, exactly=True)
        return self._converted_to(value, None)

    def _rebuild_nodes(self, source: Graph) -> None:
        for node in source:
            self._b.inherit(node)
            self._counterparts.update(zip(node.outputs, self._rebuild(node), strict=True))
            release_temporaries(node)

    def _rebuild_with_graphs(self, node: Node) -> Sequence[Value]:
        """Add the counterpart of a node that has nested graphs, and return its results."""
        results = [self._nested_result(node, position) for position in range(len(node.outputs))]
        if Trait.CONTROL_FLOW in node.op.traits:
            count = vars(node.attrs).get("carried", 0)
            operands = [*map(self._converted_to, node.inputs[:count], results)]
            operands += map(self._passed, node.inputs[count:])
            inputs = [x.quant for x in operands[-len(passed_operands(node)) :]]
        else:
            operands, inputs = [self._converted_to(x, None) for x in node.inputs], []
        attrs = {
            name: self._nested(each, inputs, results) if isinstance(each, Graph) else each
            for name, each in vars(node.attrs).items()
        }
        return self._b.emit(node.op, operands, **attrs)

    def _nested_result(self, node: Node, position: int) -> Quantization | None:
        """Return how a branch or a loop stores one of its results. None means float.

        A loop keeps a scale that the target gives the step's own result, if that clips nothing.
        """
        y = node.outputs[position]
        if not (dtype := self._selection.nested_results.get(y)):
            return None
        quant, (body, *others) = self._ranges.quantization(y, dtype), node.subgraphs
        last = body.outputs[position].producer
        if others or not last or not (scheme := self._selection.static.get(last)):
            return quant
        own = scheme.policy.result_scale(last, quant)
        return own if own.zero_point == quant.zero_point and own.scale >= quant.scale else quant

    def _passed(self, x: Value) -> Value:
        """Return an operand of a branch or a loop. It stays quantized if that saves a conversion.

        A float operand is quantized inside, where its range is that of the data which gets there.
        """
        readers = [user for inner in inner_inputs(x) for user in inner.users]
        scheme = next(filter(None, map(self._selection.static.get, readers)), None)
        if scheme and scheme.activations and x.is_constant:
            return self._quantized(x, scheme.activations)
        counterpart = self._counterpart(x)
        is_passed_on = any(user.op is HOLD or user.subgraphs for user in readers)
        is_integer = not counterpart.dtype.is_floating_point
        return (
            counterpart if is_integer and (scheme or is_passed_on) else self._converted_to(x, None)
        )

    def _nested(
        self,
        source: Graph,
        inputs: Sequence[Quantization | None],
        outputs: Sequence[Quantization | None],
    ) -> Graph:
        """Return a nested graph's counterpart, whose first inputs and outputs are as given."""
        for x, quant in zip(source.inputs, chain(inputs, repeat(None)), strict=False):
            self._counterparts[x] = Value(x.type.quantized(quant))
        outer, graph = self._b, Graph(self._counterparts[x] for x in source.inputs)
        self._b = Builder(graph)
        self._rebuild_nodes(source)
        self._b = Builder(graph, origin=outer.origin)
        graph.set_results(map(self._converted_to, source.outputs, chain(outputs, repeat(None))))
        graph.erase_unused()
        self._b = outer
        return graph

    def _rebuild(self, node: Node) -> Sequence[Value]:
        """Add a node's counterpart to the quantized graph, and return its results."""
        if node.op is ops.fake_quantize:
            return [self._fake_quantize(node)]
        if node.subgraphs:
            return self._rebuild_with_graphs(node)
        if node.op is ops.check and node.inputs[0].is_constant:
            # A builder would fold it and fail, though it may be in a branch that is never taken.
            check = copy_node(node, [self._counterpart(node.inputs[0])])
            self._b.graph.insert(check, self._b.before)
            return check.outputs
        if scheme := self._selection.static.get(node):
            operands, result = self._static(node, scheme)
            if node.op in (ops.less, ops.less_equal):
                operands = self._with_finite_threshold(node, operands)
            if (truth := self._outcome_against_infinity(node, operands)) is not None:
                return [self._b.full(node.output.shape, truth, torch.bool)]
            # Only now are the scales known, and a target's rules may limit their ratios.
            quants = [x.quant for x in operands]
            is_rewritten = node in self._selection.rewritten
            if is_rewritten or has_lowering(self._lowerings, node, quants, result):
                return self._emit(node, operands, result)
        elif format := self._selection.weights.get(node):
            if node.op is ops.take:
                table = self._weight(node.inputs[0], format)
                result = table.quant if format.is_per_tensor else None
                return self._emit(node, [table, self._counterpart(node.inputs[1])], result)
            x, weight, bias = node.inputs
            data = self._converted_to(x, None)
            if node in self._selection.dynamic:
                data = self._convert(data, dynamic_input_format(node))
            return self._emit(
                node, [data, self._weight(weight, format), self._counterpart(bias)], None
            )
        return self._b.emit(
            node.op, [self._converted_to(x, None) for x in node.inputs], **vars(node.attrs)
        )

    def _fake_quantize(self, node: Node) -> Value:
        """Quantize a value as PT2E did. Dynamic quantization is left to the next layer."""
        (x,) = node.inputs
        if node.attrs.to.is_dynamic:
            return self._counterpart(x)
        if node not in self._selection.static:
            return self._b.like(node, self._converted_to(x, None))
        result = self._converted_to(x, node.attrs.to)
        self.recipes[node] = Recipe([result], result.quant, node.attrs, is_measured_at_user=False)
        return result

    def _emit(
        self, node: Node, operands: list[Value], result: Quantization | None
    ) -> Sequence[Value]:
        is_measured_at_user = self._ranges.is_narrowed_for_user(node.output)
        self.recipes[node] = Recipe(operands, result, node.attrs, is_measured_at_user)
        return self._b.emit(node.op, operands, quant=result, **vars(node.attrs))

    def _static(self, node: Node, scheme: Scheme) -> tuple[list[Value], Quantization | None]:
        """Return the operands of a statically quantized node, and its results' quantization."""
        activations, inside = scheme.activations, self._selection.inside_chains
        assert activations
        floats = [x for x in node.inputs if is_float32(x)]
        has_int16_result = scheme.policy.result_type(node) == torch.int16
        dtype = torch.int16 if has_int16_result else self._ranges.dtype(node.output, activations)

        def own_range() -> Quantization | None:
            if not is_float32(node.output) or node.output in inside:
                return None
            return scheme.policy.result_scale(node, self._ranges.quantization(node.output, dtype))

        if not inside.isdisjoint((*node.inputs, node.output)):
            operands = [
                self._counterpart(x)
                if x in inside or x.is_constant
                else self._quantized(x, activations)
                for x in node.inputs
            ]
            return operands, own_range()
        if node in self._selection.weights and node.op is ops.take:
            return self._static_lookup(node, dtype)
        if node in self._selection.weights:
            return self._static_layer(node, scheme, own_range())
        if selects(node.op) and floats:
            quant = self._quantized(floats[0], dtype).quant if is_lossless(node) else own_range()
            return [
                self._converted_to(x, quant) if is_float32(x) else self._counterpart(x)
                for x in node.inputs
            ], quant
        if node.op is ops.matmul:
            return [self._quantized(x, activations, exactly=True) for x in node.inputs], own_range()
        return [self._operand(node, x, scheme, dtype) for x in node.inputs], own_range()

    def _with_finite_threshold(self, comparison: Node, operands: list[Value]) -> list[Value]:
        """Make a comparison with minus infinity test for the low number that represents it."""
        side = 1 if comparison.op is ops.less else 0
        variable, limit = comparison.inputs[side], comparison.inputs[1 - side]
        quant = operands[side].quant
        if quant and uniform(limit) == -math.inf:
            threshold = self._ranges.infinity_threshold(variable, quant)
            if threshold is not None:
                operands[1 - side] = Value.constant(torch.full(limit.type.max_shape, threshold))
        return operands

    def _outcome_against_infinity(self, node: Node, operands: list[Value]) -> bool | None:
        """Return the constant outcome of comparing with an infinity that no integer represents."""
        if node.op not in _COMPARISONS or node.output in self._selection.inside_chains:
            return None
        for side in (0, 1):
            variable, limit = node.inputs[side], uniform(node.inputs[1 - side])
            quant = operands[side].quant
            if not quant or variable.is_constant or limit is None or not math.isinf(limit):
                continue
            if limit > 0 or self._ranges.infinity_threshold(variable, quant) is None:
                numbers = (limit, 0.0) if side else (0.0, limit)
                return bool(node.op.reference(*map(torch.tensor, numbers)))
        return None

    def _operand(self, node: Node, x: Value, scheme: Scheme, result: torch.dtype) -> Value:
        """Return an operand of an arithmetic node. A constant gets the type `result`."""
        assert scheme.activations
        if x.data is None or not is_float32(x):
            return self._quantized(x, scheme.activations)
        if node.op is ops.pow and x is node.inputs[1]:
            return self._counterpart(x)
        is_quantized = scheme.policy.quantizes_constants
        given = given_quantization(x, self._given) if is_quantized else None
        if given and given.is_per_tensor and given.dtype == result:
            return self._converted_to(x, given)
        if is_float32(node.output) and (magnitude := self._ranges.mask_magnitude(node.output)):
            x = Value.constant(x.data.clamp(-magnitude, magnitude), x.name)
        return weights.quantized_operand(x, result) if is_quantized else self._counterpart(x)

    def _static_lookup(
        self, node: Node, dtype: torch.dtype
    ) -> tuple[list[Value], Quantization | None]:
        """Return a lookup's table and indices, and a quantization that holds any of its rows."""
        (exact, indices), format = node.inputs, self._selection.weights[node]
        table = self._weight(exact, format)
        whole = table if format.is_per_tensor else weights.quantized_operand(exact, dtype)
        return [table, self._counterpart(indices)], whole.quant

    def _static_layer(
        self, node: Node, scheme: Scheme, result: Quantization | None
    ) -> tuple[list[Value], Quantization]:
        """Return a layer's input, weights and corrected bias, and its result's quantization."""
        assert scheme.activations
        x = self._quantized(node.inputs[0], scheme.activations, exactly=True)
        format, name = self._selection.weights[node], node.inputs[2].name
        assert x.quant
        assert result
        bias = weights.effective_bias(node, x.quant, result)
        weight = self._weight(node.inputs[1], format, weights.least_scales(bias, x.quant, result))
        assert weight.quant
        seen = self._ranges.observations.means.get(node.inputs[0])
        means = seen.estimate() if seen and node.op is not ops.conv_transpose else None
        if means is not None:
            bias = bias - weights.mean_rounding_error(node, weight, means)
        if not scheme.policy.quantizes_constants:
            return [x, weight, Value.constant(bias, name)], result
        return [x, weight, weights.quantized_bias(bias, name, x.quant, weight.quant)], result

    def _weight(
        self, weight: Value, format: Quantization, least: torch.Tensor | None = None
    ) -> Value:
        """Return a weight in this format, with scales of at least `least`."""
        if kept := given_blocks(weight, format, self._given):
            return self._conversions.setdefault((weight, kept.quant), kept)
        if least is None and (rounded := self._selection.rounded.get((weight, format))):
            return self._counterpart(rounded)
        quant = format
        if not format.dtype.is_floating_point:
            scales = self._weight_scales(weight, format)
            quant = weights.with_scales(format, scales if least is None else scales.maximum(least))
        if (weight, quant) not in self._conversions:
            is_given = weight.name in self._given
            self._conversions[weight, quant] = weights.quantized_weight(weight, quant, is_given)
        return self._conversions[weight, quant]

    def _weight_scales(self, weight: Value, format: Quantization) -> torch.Tensor:
        assert weight.data is not None
        if (weight, format) not in self._scales:
            given = None if format.bits else given_weight_scales(weight, self._given)
            self._scales[weight, format] = (
                weights.weight_scales(weight.data, format, self._search_scales)
                if given is None
                else given
            )
        return self._scales[weight, format]

    def _quantized(self, value: Value, dtype: torch.dtype, exactly: bool = False) -> Value:
        """Quantize a value to `dtype`. Unless `exactly`, one that is quantized keeps its width."""
        counterpart = self._counterpart(value)
        if not is_float32(value):
            return counterpart
        if value.is_constant:
            return weights.quantized_operand(value, dtype)
        if counterpart.quant and counterpart.dtype.itemsize == dtype.itemsize:
            return self._convert(counterpart, counterpart.quant.shifted_to(dtype))
        if counterpart.quant and not counterpart.dtype.is_floating_point and not exactly:
            return counterpart
        return self._convert(counterpart, self._ranges.quantization(value, dtype))

    def _converted_to(self, value: Value, quant: Quantization | None) -> Value:
        """Return a value of the float graph with this quantization, or with None, in float."""
        return self._convert(self._counterpart(value), quant)

    def _convert(self, counterpart: Value, quant: Quantization | None) -> Value:
        if (counterpart, quant) not in self._conversions:
            self._conversions[counterpart, quant] = self._b.convert(counterpart, quant)
        return self._conversions[counterpart, quant]

    def _counterpart(self, value: Value) -> Value:
        """Return the quantized graph's value for one of the float graph. Constants are copied."""
        if value not in self._counterparts:
            self._counterparts[value] = Value(value.type, data=value.data, name=value.name)
        return self._counterparts[value]
