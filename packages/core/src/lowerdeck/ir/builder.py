"""Adds nodes to a graph: `b.add(x, 1.0)`, `b.amax(x, axes=(1,))`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import dims, ops
from lowerdeck.ir.dims import Dim, Expr
from lowerdeck.ir.graph import Graph, Node, Value
from lowerdeck.ir.inference import INFERRED, infer_types, selects
from lowerdeck.ir.interpreter import apply_typed
from lowerdeck.ir.op import Attrs, Op, Trait, calling_module, find_operator
from lowerdeck.ir.ops import aten_call
from lowerdeck.ir.ops.movement import Padding, with_size
from lowerdeck.ir.origin import UNKNOWN, Origin
from lowerdeck.ir.precision import Precision
from lowerdeck.ir.quantization import Quantization
from lowerdeck.ir.types import TensorType

Operand = Value | float | Expr

SMALL_CONSTANT_BYTES = 1 << 16
"""Folding may always create a constant of this size."""


def fold(
    op: Op, inputs: Sequence[Value], attrs: Attrs, types: Sequence[TensorType], limit: int
) -> list[Value] | None:
    """Return an operator's results as constants, unless they outgrow its operands and `limit`."""
    # A loop may never end, and a nested graph may name dynamic sizes.
    if op is ops.define_size or Trait.CONTROL_FLOW in op.traits:
        return None
    if all(0 in type.shape and type.is_static for type in types):
        return [Value(type, data=torch.empty(type.max_shape, dtype=type.dtype)) for type in types]
    operands = []
    for value in inputs:
        if (data := _known_data(value)) is None:
            return None
        operands.append(data)
    if _is_dynamic((*vars(attrs).values(), *(type.shape for type in types))):
        return None
    grows = sum(t.max_elements for t in types) > sum(operand.numel() for operand in operands)
    if grows and sum(type.max_bytes for type in types) > limit:
        return None
    with torch.no_grad():
        results = apply_typed(op, operands, attrs, {}, (value.type for value in inputs), types)
    name = next((value.name for value in inputs if value.name), "")
    return [
        Value.constant(result, name, type.quant)
        for result, type in zip(results, types, strict=True)
    ]


def _known_data(value: Value) -> torch.Tensor | None:
    """Return a value's data if it is known: that of a constant, or of an empty tensor."""
    if value.data is None and 0 in value.type.shape and value.type.is_static:
        return torch.empty(value.type.max_shape, dtype=value.dtype)
    return value.data


def _is_dynamic(attribute: Any) -> bool:
    if isinstance(attribute, tuple):
        return any(map(_is_dynamic, attribute))
    return isinstance(attribute, Expr)


class Builder:
    """Inserts nodes at one place in a graph, all with one origin and precision.

    Every operator is a method. Elementwise operators take numbers as operands, and align ranks as
    NumPy does. Operators on constants are folded, and the helpers here emit no node for a no-op.
    `quant=` gives the quantization of a result; see `inference` for the default.
    """

    def __init__(self, graph: Graph, before: Node | None = None, origin: Origin = UNKNOWN) -> None:
        self.graph = graph
        self.before = before or graph.end
        self.origin = origin
        self.precision = Precision.DEFAULT
        self.created: list[Node] = []

    @staticmethod
    def at(graph: Graph, node: Node, before: Node | None = None) -> Builder:
        """Return a builder that inherits from `node`, and inserts before it or before `before`."""
        builder = Builder(graph, before or node, node.origin)
        builder.precision = node.precision
        return builder

    def inherit(self, node: Node, *, as_part: bool = False) -> None:
        """Give the nodes that are built from here on the origin and the precision of `node`.

        With `as_part`, they are the steps of a decomposition of that node.
        """
        self.origin = node.origin.as_part() if as_part else node.origin
        self.precision = node.precision | Precision.INTERMEDIATE if as_part else node.precision

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self.apply, find_operator(name, calling_module()))

    def emit(self, op: Op, inputs: Sequence[Value], **attributes: Any) -> Sequence[Value]:
        """Apply an operator to exactly these inputs, and return all of its results."""
        quant = attributes.pop("quant", INFERRED)
        attrs = Attrs(attributes)
        try:
            types = infer_types(op, [value.type for value in inputs], attrs, quant)
        except InvalidGraphError as error:
            operands = ", ".join(str(value.type) for value in inputs)
            raise InvalidGraphError(f"{op}({operands}): {error}, at {self.origin}") from None
        if folded := fold(op, inputs, attrs, types, SMALL_CONSTANT_BYTES):
            return folded
        node = Node(op, inputs, attrs, types, self.origin, self.precision)
        self.graph.insert(node, self.before)
        self.created.append(node)
        return node.outputs

    def apply(self, op: Op, *operands: Operand, **attributes: Any) -> Value:
        """Apply an operator and return its first result."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        if Trait.ELEMENTWISE in op.traits and len(operands) > 1:
            dtype, rank = tensors[-1].type.real.dtype, max(tensor.rank for tensor in tensors)
            tensors = [self.with_rank(self.tensor(operand, dtype), rank) for operand in operands]
        return self.emit(op, tensors, **attributes)[0]

    def like(self, node: Node, *inputs: Value, **changes: Any) -> Value:
        """Apply a node's operator again, to other inputs and with some attributes changed."""
        if node.output.quant and not selects(node.op):
            changes.setdefault("quant", node.output.quant)
        return self.apply(node.op, *inputs, **(vars(node.attrs) | changes))

    def call(
        self, overload: torch._ops.OpOverload, *arguments: Any, types: Sequence[TensorType]
    ) -> Sequence[Value]:
        """Apply a PyTorch operator to all of its arguments, in the order of its schema."""
        operands: list[Value] = []

        def lift(argument: Any) -> Any:
            if not isinstance(argument, Value):
                return argument
            operands.append(argument)
            return aten_call.Operand(len(operands) - 1)

        names = [parameter.name for parameter in overload._schema.arguments]
        named = list(zip(names, map_aggregate(arguments, lift), strict=True))
        return self.emit(ops.aten, operands, overload=overload, arguments=named, types=types)

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """Return a constant with this data: a tensor, a number or a list."""
        return Value.constant(torch.as_tensor(data, dtype=dtype))

    def tensor(self, operand: Operand, dtype: torch.dtype) -> Value:
        """Return a value as it is, and a number or a size as a tensor of rank 0."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Expr):
            return self.cast(self.size_value(size=operand), dtype)
        widest = torch.float64 if isinstance(operand, float) else None
        return Value.constant(torch.tensor(operand, dtype=widest).to(dtype))

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: torch.dtype) -> Value:
        """Return a tensor whose elements all equal `fill`."""
        return self.broadcast(self.cast(self.tensor(fill, dtype), dtype), shape)

    def zero_bias(self, weight: Value) -> Value:
        """Return a bias of zeros for a layer's weight."""
        if isinstance(weight.shape[0], int):
            return self.constant(torch.zeros(weight.shape[0], dtype=weight.type.real.dtype))
        return self.full(weight.shape[:1], 0, weight.type.real.dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Convert a value to another element type."""
        return x if x.dtype == dtype else self.apply(ops.cast, x, dtype=dtype)

    def convert(self, x: Value, quant: Quantization | None) -> Value:
        """Quantize or requantize a value, or with None for `quant`, dequantize it."""
        if x.quant == quant:
            return x
        return self.apply(ops.quantize, x, to=quant) if quant else self.apply(ops.dequantize, x)

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        """Give a value's elements another shape."""
        shape = tuple(shape)
        return x if x.shape == shape else self.apply(ops.reshape, x, shape=shape)

    def with_rank(self, x: Value, rank: int) -> Value:
        """Add leading axes of size 1."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        """Insert an axis of size 1."""
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, *axes: int) -> Value:
        """Drop some axes of size 1."""
        return self.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))

    def flatten(self, x: Value, start: int = 0, stop: int | None = None) -> Value:
        """Merge the axes from `start` up to, but without, `stop`."""
        stop = x.rank if stop is None else stop
        return self.reshape(
            x, (*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:])
        )

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        """Permute the axes: axis `i` of the result is axis `order[i]` of `x`."""
        order = tuple(order)
        return x if order == tuple(range(x.rank)) else self.apply(ops.transpose, x, order=order)

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        """Exchange two axes."""
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Iterable[Dim]) -> Value:
        """Repeat a value along its axes of size 1, and along new leading axes."""
        shape = tuple(shape)
        x = self.with_rank(x, len(shape))
        return x if x.shape == shape else self.apply(ops.broadcast, x, shape=shape)

    def narrow(self, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        """Take `size` elements along one axis, `step` apart, from `start` on."""
        if start == 0 and size == x.shape[axis]:
            return x
        starts, steps = with_size((0,) * x.rank, axis, start), with_size((1,) * x.rank, axis, step)
        return self.apply(
            ops.slice, x, starts=starts, sizes=with_size(x.shape, axis, size), steps=steps
        )

    def select(self, x: Value, axis: int, index: Dim) -> Value:
        """Take the slice at one index of an axis, and drop that axis."""
        return self.squeeze(self.narrow(x, axis, index, 1), axis)

    def concat(self, *parts: Value, axis: int) -> Value:
        """Join values along an existing axis."""
        filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return filled[0] if len(filled) == 1 else self.apply(ops.concat, *filled, axis=axis)

    def stack(self, parts: Iterable[Value], axis: int = 0) -> Value:
        """Join values along a new axis."""
        return self.concat(*(self.unsqueeze(part, axis) for part in parts), axis=axis)

    def pad(self, x: Value, padding: Padding, value: float = 0) -> Value:
        """Pad each axis with a constant, by its pair `(before, after)` in `padding`."""
        if all(side == 0 for pair in padding for side in pair):
            return x
        return self.apply(ops.pad, x, padding=padding, value=value)

    def pad_axis(self, x: Value, axis: int, before: int, after: int, value: float = 0) -> Value:
        """Pad one axis with a constant."""
        return self.pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.rank)], value)

    def clamp(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """Limit a value from below, from above, or both."""
        return x if low is None and high is None else self.apply(ops.clamp, x, low=low, high=high)

    def matmul(self, a: Value, b: Value, transpose_b: bool = False) -> Value:
        """Multiply matrices, or batches of them, with `b` transposed if `transpose_b` is set."""
        rank = max(a.rank, b.rank)
        return self.apply(
            ops.matmul, self.with_rank(a, rank), self.with_rank(b, rank), transpose_b=transpose_b
        )

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """Apply a linear layer, whose bias is zero if none is given."""
        return self.apply(ops.linear, x, weight, bias or self.zero_bias(weight))
