"""Builds the quantized twin of a float graph, with conversions only where data really converts."""

import math
from collections.abc import Mapping, Sequence

import torch

from lowerdeck.backend import LoweringTable, Scheme
from lowerdeck.ir import Builder, Graph, Node, Origin, Quantization, Value, ops, selects
from lowerdeck.ir.op import Attrs
from lowerdeck.passes import uniform
from lowerdeck.quantize import weights
from lowerdeck.quantize.layer_noise import Recipe
from lowerdeck.quantize.marked import given_form, given_weight_scales
from lowerdeck.quantize.ranges import Ranges
from lowerdeck.quantize.selection import Selection, accepts, dynamic_input, is_exact, is_real

_COMPARISONS = (ops.equal, ops.not_equal, ops.less, ops.less_equal)


class Assignment:
    def __init__(
        self,
        source: Graph,
        selection: Selection,
        ranges: Ranges,
        lowerings: LoweringTable,
        search_scales: bool,
        bodies: Mapping[Node, Graph],
        given: Mapping[str, Quantization],
    ) -> None:
        self._source, self._selection, self._ranges = source, selection, ranges
        self._lowerings, self._search_scales, self._bodies = lowerings, search_scales, bodies
        self._given = given
        self.recipes: dict[Node, Recipe] = {}
        self._graph = Graph()
        self._b = Builder(self._graph)
        self._twins: dict[Value, Value] = {}
        self._converted: dict[tuple[Value, Quantization | None], Value] = {}
        self._scales: dict[tuple[Value, Quantization], torch.Tensor] = {}

    def run(self) -> Graph:
        source, graph = self._source, self._graph
        for value in (*source.inputs, *source.states):
            dtype = self._selection.ends.get(value)
            type = (
                value.type.quantized(self._ranges.quantization(value, dtype))
                if dtype
                else value.type
            )
            self._twins[value] = Value(type, name=value.name)
        graph.inputs = [self._twins[value] for value in source.inputs]
        graph.states = {self._twins[value]: state for value, state in source.states.items()}
        for node in source:
            self._b.inherit(node)
            self._twins.update(zip(node.outputs, self._twin_of(node), strict=True))
        self._b = Builder(graph, origin=Origin("output"))
        updates = {
            self._twins[target]: self._as(value, self._twins[target].quant)
            for target, value in source.updates.items()
        }
        graph.set_results([self._output(value) for value in source.outputs], updates)
        graph.erase_unused()
        return graph

    def operand(self, node: Node, position: int) -> Value:
        """After `run`, the value that a node's twin reads in place of one operand."""
        recipe = self.recipes.get(node)
        return recipe.operands[position] if recipe else self._as(node.inputs[position], None)

    def quantization(self, value: Value) -> Quantization | None:
        """After `run`, how a value's twin is quantized."""
        return self._twin(value).quant

    def _output(self, value: Value) -> Value:
        dtype = self._selection.ends.get(value)
        return self._quantized(value, dtype, exactly=True) if dtype else self._as(value, None)

    def _twin_of(self, node: Node) -> Sequence[Value]:
        if node.op is ops.fake_quantize:
            return [self._marked(node)]
        if node.body:
            operands = [self._as(x, None) for x in node.inputs]
            return self._emit(node, operands, None, body=self._bodies[node])
        if scheme := self._selection.static.get(node):
            operands, result = self._static(node, scheme)
            if node.op in (ops.less, ops.less_equal):
                operands = self._with_finite_threshold(node, operands)
            if (truth := self._outcome_against_infinity(node, operands)) is not None:
                return [self._b.full(node.output.shape, truth, torch.bool)]
            # Only now are the scales known, and a target's rules may limit their ratios.
            quants = [x.quant for x in operands]
            if node in self._selection.rewritten or accepts(self._lowerings, node, quants, result):
                return self._emit(node, operands, result)
        elif form := self._selection.weights.get(node):
            if node.op is ops.take:
                table = self._weight(node.inputs[0], form)
                result = form if form.is_per_tensor else None
                return self._emit(node, [table, self._twin(node.inputs[1])], result)
            x, weight, bias = node.inputs
            data = self._as(x, None)
            if node in self._selection.dynamic:
                data = self._convert(data, dynamic_input(node))
            return self._emit(node, [data, self._weight(weight, form), self._twin(bias)], None)
        return self._b.emit(node.op, [self._as(x, None) for x in node.inputs], **vars(node.attrs))

    def _marked(self, mark: Node) -> Value:
        """A dynamic mark is left to the layer that reads it, which takes a scale for each row."""
        (x,) = mark.inputs
        if mark not in self._selection.static:
            return self._twin(x)
        twin = self._as(x, mark.attrs.to)
        self.recipes[mark] = Recipe([twin], twin.quant, mark.attrs, is_measured_later=False)
        return twin

    def _emit(
        self, node: Node, operands: list[Value], result: Quantization | None, **changes: Graph
    ) -> Sequence[Value]:
        attrs = vars(node.attrs) | changes
        is_measured_later = self._ranges.is_cut_for_user(node.output)
        self.recipes[node] = Recipe(operands, result, Attrs(attrs), is_measured_later)
        return self._b.emit(node.op, operands, quant=result, **attrs)

    def _static(self, node: Node, scheme: Scheme) -> tuple[list[Value], Quantization | None]:
        """The operands of a quantized node, and the quantization of its results."""
        narrow, inside = scheme.activations, self._selection.inside_chains
        assert narrow
        real = [x for x in node.inputs if is_real(x)]
        dtype = (
            torch.int16
            if scheme.policy.result_type(node) == torch.int16
            else self._ranges.dtype(node.output, narrow)
        )

        def own_range() -> Quantization | None:
            has_range = is_real(node.output) and node.output not in inside
            return self._ranges.quantization(node.output, dtype) if has_range else None

        if not inside.isdisjoint((*node.inputs, node.output)):
            return [
                self._twin(x) if x in inside or x.is_constant else self._quantized(x, narrow)
                for x in node.inputs
            ], own_range()
        if node in self._selection.weights:
            return self._static_layer(node, scheme, own_range())
        if selects(node.op) and real:
            quant = self._quantized(real[0], dtype).quant if is_exact(node) else own_range()
            return [self._as(x, quant) if is_real(x) else self._twin(x) for x in node.inputs], quant
        if node.op is ops.matmul:
            return [self._quantized(x, narrow, exactly=True) for x in node.inputs], own_range()
        return [self._operand(node, x, scheme, dtype) for x in node.inputs], own_range()

    def _with_finite_threshold(self, comparison: Node, operands: list[Value]) -> list[Value]:
        """Minus infinity is stored as a low number, and a test for it must look for that."""
        side = 1 if comparison.op is ops.less else 0
        variable, limit = comparison.inputs[side], comparison.inputs[1 - side]
        quant = operands[side].quant
        if quant and uniform(limit) == -math.inf:
            floor = self._ranges.finite_floor(variable, quant)
            if floor is not None:
                operands[1 - side] = Value.constant(torch.full(limit.type.max_shape, floor))
        return operands

    def _outcome_against_infinity(self, node: Node, operands: list[Value]) -> bool | None:
        """No integer stands for infinity, so such a comparison has one outcome for all of them."""
        if node.op not in _COMPARISONS or node.output in self._selection.inside_chains:
            return None
        for side in (0, 1):
            variable, limit = node.inputs[side], uniform(node.inputs[1 - side])
            quant = operands[side].quant
            if not quant or variable.is_constant or limit is None or not math.isinf(limit):
                continue
            if limit > 0 or self._ranges.finite_floor(variable, quant) is None:
                numbers = (limit, 0.0) if side else (0.0, limit)
                return bool(node.op.reference(*map(torch.tensor, numbers)))
        return None

    def _operand(self, node: Node, x: Value, scheme: Scheme, result: torch.dtype) -> Value:
        assert scheme.activations
        if x.data is None or not is_real(x):
            return self._quantized(x, scheme.activations)
        if node.op is ops.pow and x is node.inputs[1]:
            return self._twin(x)
        given = None if not scheme.policy.quantizes_constants else given_form(x, self._given)
        if given and given.is_per_tensor and given.dtype == result:
            return self._as(x, given)
        if is_real(node.output) and (depth := self._ranges.hiding_depth(node.output)):
            x = Value.constant(x.data.clamp(-depth, depth), x.name)
        return (
            self._twin(x)
            if not scheme.policy.quantizes_constants
            else weights.quantized_operand(x, result)
        )

    def _static_layer(
        self, node: Node, scheme: Scheme, result: Quantization | None
    ) -> tuple[list[Value], Quantization]:
        assert scheme.activations
        x = self._quantized(node.inputs[0], scheme.activations, exactly=True)
        form, name = self._selection.weights[node], node.inputs[2].name
        assert x.quant
        assert result
        bias = weights.effective_bias(node, x.quant, result)
        weight = self._weight(node.inputs[1], form, weights.least_scales(bias, x.quant, result))
        assert weight.quant
        seen = self._ranges.observations.means.get(node.inputs[0])
        means = seen.estimate() if seen and node.op is not ops.conv_transpose else None
        if means is not None:
            bias = bias - weights.mean_rounding_error(node, weight, means)
        if not scheme.policy.quantizes_constants:
            return [x, weight, Value.constant(bias, name)], result
        return [x, weight, weights.quantized_bias(bias, name, x.quant, weight.quant)], result

    def _weight(
        self, weight: Value, form: Quantization, least: torch.Tensor | None = None
    ) -> Value:
        quant = form
        if not form.dtype.is_floating_point:
            scales = self._weight_scales(weight, form)
            quant = weights.with_scales(form, scales if least is None else scales.maximum(least))
        if (weight, quant) not in self._converted:
            is_given = weight.name in self._given
            self._converted[weight, quant] = weights.quantized_weight(weight, quant, is_given)
        return self._converted[weight, quant]

    def _weight_scales(self, weight: Value, form: Quantization) -> torch.Tensor:
        assert weight.data is not None
        if (weight, form) not in self._scales:
            given = None if form.bits else given_weight_scales(weight, self._given)
            self._scales[weight, form] = (
                weights.weight_scales(weight.data, form, self._search_scales)
                if given is None
                else given
            )
        return self._scales[weight, form]

    def _quantized(self, value: Value, dtype: torch.dtype, exactly: bool = False) -> Value:
        """A value in `dtype`, or unless `exactly` is set, in another width that it has already."""
        twin = self._twin(value)
        if not is_real(value):
            return twin
        if value.is_constant:
            return weights.quantized_operand(value, dtype)
        if twin.quant and twin.dtype.itemsize == dtype.itemsize:
            return self._convert(twin, twin.quant.shifted_to(dtype))
        if twin.quant and not twin.dtype.is_floating_point and not exactly:
            return twin
        return self._convert(twin, self._ranges.quantization(value, dtype))

    def _as(self, value: Value, quant: Quantization | None) -> Value:
        return self._convert(self._twin(value), quant)

    def _convert(self, twin: Value, quant: Quantization | None) -> Value:
        if (twin, quant) not in self._converted:
            self._converted[twin, quant] = self._b.convert(twin, quant)
        return self._converted[twin, quant]

    def _twin(self, value: Value) -> Value:
        if value not in self._twins:
            self._twins[value] = Value(value.type, data=value.data, name=value.name)
        return self._twins[value]
