"""Gives a model that calls `fake_quantize`, or has torchao's weights, the form of one from PT2E.

A rounded activation becomes a `fake_quantize` node, and a rounded weight a float constant whose
scales are recorded by name. Rounding that the target cannot hold becomes float arithmetic.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowerdeck.backend import Target
from lowerdeck.frontend.integer_weights import InputRounding, IntegerWeight
from lowerdeck.frontend.pt2e import Prequantized
from lowerdeck.frontend.stored_tensors import MemoryKey, memory_key
from lowerdeck.ir import (
    Builder,
    Graph,
    Module,
    Node,
    Quantization,
    TensorType,
    Value,
    ops,
    with_size,
)
from lowerdeck.ir.builder import fold
from lowerdeck.ir.op import Attrs
from lowerdeck.ir.ops.aten_call import aten_name, fill_operands
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.passes.decompositions.rounding import round_to_steps
from lowerdeck.quantize.prequantized.scales import format_for

_DYNAMIC = Quantization(torch.int8, is_dynamic=True)
_SMALLEST_DYNAMIC_SCALE = torch.finfo(torch.float32).eps


def is_fake_quantize(operator: Any) -> bool:
    """Return whether a PyTorch operator is one of the variants of `fake_quantize`."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    name = aten_name(operator).lstrip("_")
    return name.startswith("fake_quantize_") and not name.endswith("_backward")


def adopt_quantization(
    module: Module, weights: Mapping[MemoryKey, IntegerWeight], target: Target, scheme: str | None
) -> Prequantized | None:
    """Rewrite a freshly imported module, and return the quantization that the target can keep.

    `weights` has the integers behind each constant that stands for a quantized tensor, and `scheme`
    is the one that the user asked for, if any.
    """
    adoption = _Adoption(target, scheme)
    for graph in module.graphs:
        for node in graph:
            if node.op is ops.aten and is_fake_quantize(node.attrs.overload):
                adoption.replace_call(graph, node)
        for value in graph.constants() if weights else ():
            assert value.data is not None
            if weight := weights.get(memory_key(value.data)):
                adoption.replace_weight(graph, value, weight)
        graph.erase_unused()
    return adoption.result()


class _Adoption:
    def __init__(self, target: Target, scheme: str | None) -> None:
        self._has_users_scheme = scheme is not None
        self._is_static = any(each.activations for each in target.schemes if each.name == scheme)
        self._widths = {each.activations.itemsize for each in target.schemes if each.activations}
        self._dynamic_schemes = [each for each in target.schemes if each.is_dynamic]
        self._activations: set[torch.dtype] = set()
        self._constants: dict[str, Quantization] = {}
        self._has_integer_layers = False

    def result(self) -> Prequantized | None:
        if self._activations or self._has_integer_layers or self._has_users_scheme:
            return Prequantized(frozenset(self._activations), self._constants)
        return None

    def replace_call(self, graph: Graph, node: Node) -> None:
        """Replace a call of one of PyTorch's `fake_quantize` operators."""
        given, b = fill_operands(node.attrs.arguments, node.inputs), Builder.at(graph, node)
        switch = given.get("fake_quant_enabled")
        # The second result of some variants is a mask for gradients.
        if any(mask.users for mask in node.outputs[1:]) or (switch and switch.data is None):
            return
        x, low, high = given["self"], given["quant_min"], given["quant_max"]
        if switch and not switch.data.any():
            graph.replace_uses(node.output, x)
            return

        def parameter(name: str) -> Value:
            value = b.cast(_folded(b.tensor(given[name], torch.float32)), torch.float32)
            axis = given.get("axis", 0) % max(x.rank, 1)
            shape = with_size((1,) * x.rank, axis, value.type.max_elements) if x.rank else ()
            return b.reshape(value, shape)

        scale, zero_point = parameter("scale"), parameter("zero_point")
        data, shift = b.cast(_folded(x), torch.float32), None
        if "learnable" in aten_name(node.attrs.overload):
            zero_point = b.clamp(b.round(zero_point), low, high)
        elif "axis" in given and given["zero_point"].dtype.is_floating_point:
            # A zero point that is not a whole number is added before rounding.
            shift = b.mul(b.sub(zero_point, b.round(zero_point)), scale)
            data, zero_point = b.add(data, shift), b.round(zero_point)
        result = self._rounded(b, data, scale, zero_point, low, high)
        result = b.sub(result, shift) if shift else result
        if result.data is not None and scale.data is not None:
            steps = (result.data / scale.data).round()
            name = result.name or f"weight_{len(self._constants)}"
            result = Value.constant(result.data, name)
            feeds_linear = any(layer.op is ops.linear for layer in _layers_reading(node.output))
            self._record(name, _symmetric(steps, scale.data.flatten()), feeds_linear)
        graph.replace_uses(node.output, _cast_unfolded(b, result, x.dtype))

    def replace_weight(self, graph: Graph, value: Value, weight: IntegerWeight) -> None:
        """Record a quantized tensor's scales, and add what its layers do to their inputs."""
        quant, layers = _weight_quantization(weight), list(_layers_reading(value))
        self._record(value.name, quant, any(layer.op is ops.linear for layer in layers))
        for layer in layers:
            b = Builder.at(graph, layer)
            x = b.cast(layer.inputs[0], torch.float32)
            if weight.input_factors is not None:
                x = b.mul(x, b.constant(weight.input_factors.detach().float()))
            if weight.input_rounding:
                x = self._rounded_input(b, x, layer, weight.input_rounding, quant)
            graph.replace_uses(layer.inputs[0], b.cast(x, layer.inputs[0].dtype), [layer])
        for lookup in [] if self._is_static else list(value.users):
            if lookup.op is ops.take and not lookup.attrs.axis and value.rank == 2:
                b = Builder.at(graph, lookup)
                rows = _rows_of(b, weight, value.name, lookup.inputs[1])
                graph.replace_uses(lookup.output, b.cast(rows, value.dtype))
                graph.erase(lookup)
        if value.users and value.dtype != torch.float32:
            first = next(node for node in (*graph, graph.end) if node in value.users)
            exact = Value.constant(weight.real(), value.name)
            graph.replace_uses(value, _cast_unfolded(Builder.at(graph, first), exact, value.dtype))

    def _record(self, name: str, quant: Quantization | None, feeds_linear: bool) -> None:
        if quant:
            self._constants[name] = quant
            is_held = feeds_linear and not quant.block and bool(self._dynamic_schemes)
            self._has_integer_layers |= is_held

    def _rounded(
        self, b: Builder, x: Value, scale: Value, zero_point: Value, low: int, high: int
    ) -> Value:
        """Round by a `fake_quantize` node if a quantized type can do that, or else in float."""
        quant = None
        if scale.data is not None and zero_point.data is not None and scale.data.numel() == 1:
            quant = _activation_quantization(float(scale.data), int(zero_point.data), low, high)
        if x.is_constant or not quant or quant.dtype.itemsize not in self._widths:
            return round_to_steps(b, x, scale, zero_point, low, high)
        if (low, high) != quant.limits:
            x = b.clamp(x, *((limit - quant.zero_point) * quant.scale for limit in (low, high)))
        quant = quant.shifted_to(torch.int8) if quant.dtype == torch.uint8 else quant
        self._activations.add(quant.dtype)
        return b.fake_quantize(x, to=quant)

    def _rounded_input(
        self, b: Builder, x: Value, layer: Node, how: InputRounding, weight: Quantization | None
    ) -> Value:
        if how.scale is not None:
            offsets = torch.zeros(()) if how.zero_point is None else how.zero_point
            scale, zero_point = (
                b.constant(each.detach().float().reshape(-1, 1).squeeze(0))
                for each in (how.scale, offsets)
            )
            return self._rounded(b, x, scale, zero_point, *how.limits)
        if self._has_users_scheme:
            return x
        is_held = weight and any(format_for(weight, each) for each in self._dynamic_schemes)
        if is_held and (layer.op is ops.linear or layer.attrs.groups == 1):
            self._has_integer_layers = True
            return b.fake_quantize(x, to=_DYNAMIC)
        # A row is PyTorch's last axis, which a convolution here has ahead of its channels.
        row = x.rank - (1 if layer.op is ops.linear else 2)
        return _rounded_dynamically(b, x, [row] if how.is_per_row else list(range(x.rank)), how)


def _folded(value: Value) -> Value:
    """Return a value as a constant, if it is computed from constants alone."""
    node = value.producer
    if not node or not _is_fixed(value):
        return value
    types = [y.type for y in node.outputs]
    results = fold(node.op, list(map(_folded, node.inputs)), node.attrs, types, 1 << 62)
    return results[node.outputs.index(value)] if results else value


def _is_fixed(value: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        each = pending.pop()
        if not each.producer and not each.is_constant:
            return False
        operands = set(each.producer.inputs if each.producer else ()) - seen
        seen |= operands
        pending += operands
    return True


def _cast_unfolded(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    """Cast by a node even if `x` is constant, so that widening to float32 keeps it exact."""
    if x.dtype == dtype:
        return x
    attrs = Attrs({"dtype": dtype})
    node = Node(ops.cast, [x], attrs, [TensorType(dtype, x.shape)], b.origin, b.precision)
    b.graph.insert(node, b.before)
    return node.output


def _layers_reading(weight: Value) -> Iterator[Node]:
    for user in list(weight.users):
        if user.op in LAYERS and user.inputs[1] is weight:
            yield user
        elif user.op in (ops.transpose, ops.reshape):
            yield from _layers_reading(user.output)


def _activation_quantization(
    scale: float, zero_point: int, low: int, high: int
) -> Quantization | None:
    """Return the narrowest quantization that holds a range of integers, if there is one."""
    for dtype in (torch.int8, torch.uint8, torch.int16):
        quant = Quantization(dtype, scale, zero_point)
        least, most = quant.limits
        is_usable = 0 < quant.scale < math.inf and (dtype.itemsize == 1 or not zero_point)
        if is_usable and least <= low <= zero_point <= high <= most:
            return quant
    return None


def _symmetric(
    steps: torch.Tensor, scales: torch.Tensor, block: int | None = None
) -> Quantization | None:
    """Return the quantization without zero points that holds these steps, if 8 bits do."""
    if not steps.numel() or not (scales > 0).all() or not steps.equal(steps.round()):
        return None
    low, high = map(float, steps.aminmax())
    if low < -128 or high > 127:
        return None
    bits = 4 if low >= -8 and high <= 7 else None
    if len(scales) == 1 and not block:
        return Quantization(torch.int8, float(scales))
    return Quantization(torch.int8, block=block, bits=bits).with_scales(scales.contiguous())


def _weight_quantization(weight: IntegerWeight) -> Quantization | None:
    (rows, *columns), counts = weight.integers.shape, weight.scales.shape
    if weight.scales.numel() == 1 or counts == (rows, *[1] * len(columns)):
        return _symmetric(weight.steps(), weight.scales.flatten())
    if len(columns) == 1 and counts[0] == rows:
        return _symmetric(weight.steps(), weight.scales.flatten(), columns[0] // counts[1])
    return None


def _rounded_dynamically(b: Builder, x: Value, axes: list[int], how: InputRounding) -> Value:
    """Round in float arithmetic, to scales that span the range of `x` over some axes."""
    low, high = how.limits
    least, most = b.clamp(b.amin(x, axes=axes), high=0), b.clamp(b.amax(x, axes=axes), low=0)
    span = b.mul(b.maximum(b.neg(least), most), 2.0) if how.is_symmetric else b.sub(most, least)
    scale = b.clamp(b.div(span, float(high - low)), low=_SMALLEST_DYNAMIC_SCALE)
    if how.is_symmetric:
        return round_to_steps(b, x, scale, 0, low, high)
    zero_point = b.clamp(b.sub(float(low), b.round(b.div(least, scale))), low, high)
    return round_to_steps(b, x, scale, zero_point, low, high)


def _rows_of(b: Builder, table: IntegerWeight, name: str, indices: Value) -> Value:
    """Look up a table's integers, scales and zero points, and dequantize only the rows found."""
    (count, width), (_, blocks) = table.integers.shape, table.scales.shape

    def rows(data: torch.Tensor, name: str = "") -> Value:
        data = data.repeat_interleave(count // len(data), 0) if len(data) < count else data
        found = b.cast(b.take(Value.constant(data, name), indices, axis=0), torch.float32)
        return b.reshape(found, (*indices.shape, blocks, data.shape[1] // blocks))

    steps = rows(table.integers, name)
    if table.zero_points.any():
        steps = b.sub(steps, rows(table.zero_points))
    return b.reshape(b.mul(steps, rows(table.scales)), (*indices.shape, width))
