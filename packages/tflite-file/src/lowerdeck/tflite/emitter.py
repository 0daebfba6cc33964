"""Builds the tensors and operators of one subgraph, for lowerings to call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerdeck.ir import Dim, Expr, Graph, Node, Quantization, TensorType, Value, ops, raw_bytes
from lowerdeck.tflite.model import Model, Operator, Subgraph, Tensor
from lowerdeck.tflite.runtimes import Runtime
from lowerdeck.tflite.schema import Activation
from lowerdeck.tflite.sizes import Sizes

FIRST_CHECK_INDEX = -770_000_000
"""A failed check looks up this row, less the check's number, which the runtime's error quotes."""

_ACTIVATIONS = {
    (0, None): Activation.RELU,
    (0, 6): Activation.RELU6,
    (-1, 1): Activation.RELU_N1_TO_1,
}
_BOOLEAN_RESULTS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL")


@dataclass
class FileState:
    """What the emitters of one file's subgraphs share."""

    runtime: Runtime
    emit_graph: Callable[[Emitter, Graph], None]
    """Emits the nodes of a graph whose inputs are bound."""
    model: Model = field(default_factory=Model)
    checks: list[str] = field(default_factory=list)
    """The message of each run-time check so far."""


class Emitter:
    """Appends operators to one subgraph, and knows the tensor that holds each value of the IR."""

    def __init__(self, file: FileState, name: str) -> None:
        self.file, self.runtime = file, file.runtime
        self.subgraph = Subgraph(name)
        self.position = len(file.model.subgraphs)
        """The subgraph's position in the file, by which operators call it."""
        self.sizes = Sizes(self)
        """The tensors that hold dynamic sizes."""
        file.model.subgraphs.append(self.subgraph)
        self._tensors: dict[Value, Tensor] = {}
        self._shared: dict[Hashable, Tensor] = {}

    def nested(self, role: str) -> Emitter:
        """Return the emitter of a new subgraph, which an operator of this one will call."""
        return Emitter(self.file, f"{role}_{len(self.file.model.subgraphs)}")

    def add_input(self, type: TensorType, name: str = "") -> Tensor:
        """Add an input to the subgraph, and return it."""
        tensor = Tensor(self.runtime.stored(type), name)
        self.subgraph.inputs.append(tensor)
        return tensor

    def add_output(self, tensor: Tensor, name: str = "") -> None:
        """Add an output to the subgraph. A tensor that has another role already is copied."""
        subgraph = self.subgraph
        if 0 in tensor.type.shape and tensor.type.is_static:
            # An empty tensor needs no operator, and Micro lets none read or write it.
            tensor = Tensor(tensor.type)
        elif tensor.data is not None or tensor in subgraph.inputs or tensor in subgraph.outputs:
            tensor = self.copy(tensor, tensor.type)
        tensor.name = name
        subgraph.outputs.append(tensor)

    def tensor(self, value: Value) -> Tensor:
        """Return the tensor that holds a value: a constant, or one that has been bound."""
        if value not in self._tensors:
            assert value.data is not None, f"{value} has not been emitted"
            type = self.runtime.stored(value.type)
            name = "" if self.runtime.is_micro else value.name
            self._tensors[value] = Tensor(type, name, raw_bytes(value.data.to(type.dtype)))
        return self._tensors[value]

    def operands(self, node: Node) -> list[Tensor]:
        """Return the tensors of a node's operands."""
        return list(map(self.tensor, node.inputs))

    def bind(self, value: Value, tensor: Tensor) -> None:
        """Record that a tensor holds a value."""
        self._tensors[value] = tensor
        # Names help in a viewer, but on a microcontroller they take flash.
        if not (tensor.name or self.runtime.is_micro) and value.producer:
            tensor.name = value.producer.origin.module

    def is_bound(self, value: Value) -> bool:
        """Return whether a value has a tensor already, as that of a fused activation has."""
        return value in self._tensors

    def constant(
        self, data: Any, dtype: torch.dtype = torch.int32, quant: Quantization | None = None
    ) -> Tensor:
        """Return a constant that stores `data`: a number, nested lists, or a tensor as it is."""
        if isinstance(data, torch.Tensor):
            return Tensor(TensorType(data.dtype, tuple(data.shape), quant), data=raw_bytes(data))
        return self.once(
            (repr(data), dtype, quant),
            lambda: self.constant(torch.tensor(data, dtype=dtype), quant=quant),
        )

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return the tensor that `compute` emits, which is called only for a key's first use."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def number(self, number: float, like: Tensor) -> Tensor:
        """Return a constant of rank 0 that represents a number in the type of another tensor."""
        if quant := like.type.quant:
            number = quant.quantize(torch.tensor(float(number))).item()
        return self.constant(number, like.type.dtype, quant)

    def append(self, operator: Operator) -> None:
        """Append any operator: a custom one, or one without exactly one result."""
        self.subgraph.operators.append(operator)

    def apply(
        self, name: str, inputs: Sequence[Tensor | None], type: TensorType, **options: Any
    ) -> Tensor:
        """Append a builtin operator, and return its one result, which holds the IR's `type`."""
        result = Tensor(self.runtime.stored(type))
        self.append(Operator(name, inputs, [result], options))
        return result

    def emit(
        self, name: str, node: Node, inputs: Sequence[Tensor | None] = (), **options: Any
    ) -> None:
        """Compute a node with one builtin operator, by default on the node's own operands."""
        result = self.apply(name, inputs or self.operands(node), node.output.type, **options)
        self.bind(node.output, result)

    def emit_fused(
        self, name: str, node: Node, inputs: Sequence[Tensor | None] = (), **options: Any
    ) -> None:
        """Compute a node as `emit` does, together with the clamp after it, if the format can."""
        result, user = node.output, node.output.only_user
        is_real = result.quant or result.dtype == torch.float32
        if is_real and user and user.op is ops.clamp and user.output.quant == result.quant:
            activation = _ACTIVATIONS.get((user.attrs.low, user.attrs.high))
            if activation:
                self.emit(
                    name, user, inputs or self.operands(node), activation=activation, **options
                )
                return
        self.emit(name, node, inputs, activation=Activation.NONE, **options)

    def elementwise(self, name: str, *operands: Tensor | float) -> Tensor:
        """Apply a builtin operator to unquantized tensors and numbers that broadcast together."""
        *_, like = (x for x in operands if isinstance(x, Tensor))
        tensors = [x if isinstance(x, Tensor) else self.number(x, like) for x in operands]
        shapes = (x.type.shape for x in tensors if x.type.shape)
        shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
        dtype = torch.bool if name in _BOOLEAN_RESULTS else like.type.dtype
        return self.apply(name, tensors, TensorType(dtype, shape))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Convert a tensor's stored numbers to another type."""
        type = self.runtime.stored(TensorType(dtype, x.type.shape))
        return x if x.type == type else self.apply("CAST", [x], type)

    def convert(self, x: Tensor, quant: Quantization | None) -> Tensor:
        """Quantize or requantize a tensor, or with None for `quant`, dequantize it."""
        if x.type.quant == quant:
            return x
        return self.apply("QUANTIZE" if quant else "DEQUANTIZE", [x], x.type.quantized(quant))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Give a tensor's elements another shape."""
        return x if x.type.shape == tuple(shape) else self.copy(x, x.type.with_shape(shape))

    def copy(self, x: Tensor, type: TensorType) -> Tensor:
        """Copy a tensor's stored numbers into a new tensor with another shape or quantization."""
        return self.apply("RESHAPE", [x, self.sizes.for_reshape(type.shape)], type)

    def slice(self, x: Tensor, starts: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
        """Take `sizes` consecutive elements along each axis, from `starts` on."""
        if tuple(sizes) == x.type.shape:
            return x
        # A size of -1 reaches to the axis's end, and keeps the operand a constant.
        axes = zip(starts, sizes, x.type.shape, strict=True)
        counts = [
            -1 if isinstance(size, Expr) and start + size == whole else size
            for start, size, whole in axes
        ]
        limits = map(self.sizes.vector, (starts, counts))
        return self.apply("SLICE", [x, *limits], x.type.with_shape(sizes))

    def pad(self, x: Tensor, padding: Sequence[tuple[Dim, Dim]], fill: float) -> Tensor:
        """Pad each axis with a constant, by its pair `(before, after)` in `padding`."""
        sides = [side for pair in padding for side in pair]
        if all(side == 0 for side in sides):
            return x
        if all(isinstance(side, int) for side in sides):
            amounts = self.constant(list(map(list, padding)))
        else:
            amounts = self.reshape(self.sizes.vector(sides), (x.type.rank, 2))
        type = x.type.with_shape(
            n + sum(pair) for n, pair in zip(x.type.shape, padding, strict=True)
        )
        if fill == 0 and math.copysign(1, fill) > 0:
            return self.apply("PAD", [x, amounts], type)
        return self.apply("PADV2", [x, amounts, self.number(fill, x)], type)

    def require(self, message: str, *conditions: Tensor) -> None:
        """Make the call fail unless every element of the boolean conditions is true.

        The format has no assertion, so a failed check looks up a row that a table lacks.
        """
        if message not in self.file.checks:
            self.file.checks.append(message)
        index = FIRST_CHECK_INDEX - self.file.checks.index(message)
        passed = functools.reduce(functools.partial(self.elementwise, "LOGICAL_AND"), conditions)
        if passed.type.max_elements > 1 or not passed.type.is_static:
            axes = self.constant(list(range(passed.type.rank)))
            passed = self.apply("REDUCE_ALL", [passed, axes], TensorType(torch.bool, ()))
        failed = self.cast(self.elementwise("LOGICAL_NOT", self.reshape(passed, [1])), torch.int32)
        row, table = self.elementwise("MUL", failed, index), self.constant([[0.0]], torch.float32)
        self.apply("EMBEDDING_LOOKUP", [row, table], table.type)
