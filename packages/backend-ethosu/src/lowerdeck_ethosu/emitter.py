"""Writes a region as the TOSA graph that Vela is given."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Region
from lowerdeck.ir import Node, TensorType, Value, ops
from lowerdeck_ethosu.blob import MOST_AXES
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.workarounds.known_faults import (
    before_views,
    can_be_separated,
    is_miscompiled_pair,
    rescale_at_risk,
)
from lowerdeck_tosa.api import TYPES, GraphEmitter, Operand, Tensor, Type

_RANK = 4
_LEAST_LOOP_STEPS = 16
_COMMUTATIVE = ("ADD", "MUL", "MAXIMUM", "MINIMUM")
_FIXED_RANK_OPERATORS = ("ARGMAX", "GATHER", "IDENTITY", "MATMUL", "RESHAPE", "SCATTER")
_DATA_OPERANDS = {"MUL": 2, "NEGATE": 1, "PAD": 1, "RESCALE": 1, "SLICE": 1, "TABLE": 1, "TILE": 1}
"""For operators that also take parameters as operands, how many leading operands are data."""
_NEW_AXIS_ENTRIES: dict[str, list[tuple[int, ...]]] = {
    "PAD": [(0, 0)],
    "SLICE": [(0,), (1,)],
    "TILE": [(1,)],
}
"""The entries to prepend to each of an operator's shape operands for a new axis of size 1."""


def delegate_io_type(type: TensorType) -> TensorType:
    """Return the type in which a tensor enters or leaves the delegate.

    The NPU has no int64, so each int64 becomes a pair of int32s, low half first. A tensor with
    more axes than the delegate can describe is flattened.
    """
    if type.dtype == torch.int64:
        return TensorType(torch.int32, (type.max_elements, 2))
    return replace(type, shape=(type.max_elements,)) if len(type.shape) > MOST_AXES else type


class NpuEmitter(GraphEmitter):
    """A TOSA emitter that adapts the graph to Vela without changing what it computes.

    On NPUs without booleans, a boolean becomes an int8 that holds 0 or 1, which has the same bytes.
    Operators are given four axes, because Vela copies a tensor that is read in two shapes, even if
    they differ only in leading ones.

    A no-op is inserted between operators that Vela is known to miscompile together, beside the
    `risky_rescales` whose indices are in `separated_rescales`, and before each operator of the
    `isolated` nodes.
    """

    def __init__(self, npu: Npu, separated_rescales: set[int], isolated: set[Node]) -> None:
        super().__init__()
        self.risky_rescales: list[Tensor] = []
        """The rescales that Vela miscompiles unless it fuses them. Each is listed once for every
        slice, concatenation, pad or tile next to it.
        """
        self._npu, self._separated_rescales, self._isolated = npu, separated_rescales, isolated
        self._tables: set[bytes] = set()
        self._reshaped: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._depths: dict[Tensor, int] = {}

    def input(self, name: str, value: Value) -> Tensor:
        io_type = delegate_io_type(value.type)
        shape = _with_leading_ones(io_type.max_shape)
        entry = Tensor(shape, self.stored(TYPES[io_type.dtype]), name=name)
        if value.dtype == torch.int64:
            self.bind_pairs(value, entry)
        else:
            self.bind(value, entry)
        return entry

    def output(self, value: Value) -> Tensor:
        result = self.tensor(value)
        if value.made_by(ops.join_words):
            result = self.pairs(value)
        elif value.dtype == torch.int64:
            # Vela gives a rescale the wrong shape if two operators read it through a reshape.
            if before_views(result).operator == "RESCALE":
                result = self._separated(before_views(result))
            low = self.reshape(result, (value.type.max_elements, 1))
            high = self.elementwise("MAXIMUM", self.elementwise("MINIMUM", low, 0), -1)
            result = self.operator("CONCAT", [low, high], (low.shape[0], 2), axis=1)
        # The delegate checks only an output's size in bytes, so a final reshape is not needed.
        result = _before_reshape(result)
        # Vela converts a boolean output's true from -1 to 1, which also changes it for the
        # operators that read it.
        return self._separated(result) if result.type is Type.BOOL else result

    def reshape(self, operand: Operand, shape: Iterable[int]) -> Tensor:
        key = _before_reshape(self.tensor(operand)), tuple(shape)
        if key not in self._reshaped:
            self._reshaped[key] = super().reshape(*key)
        return self._reshaped[key]

    def operator(
        self,
        name: str,
        operands: Iterable[Operand],
        shape: Iterable[int],
        type: Type | None = None,
        **attributes: Any,
    ) -> Tensor:
        tensors, shape = list(map(self.tensor, operands)), tuple(shape)
        if name == "SELECT" and type is Type.INT32:
            # Vela miscompiles an int32 SELECT that is next to a reshape.
            condition = self.operator("CAST", tensors[:1], tensors[0].shape, Type.INT32)
            return self.arithmetic_select(condition, *tensors[1:])
        if name == "CONCAT":
            tensors = self._loop_concat_operands(shape) or tensors
        if name in _COMMUTATIVE and 0 < 2 * self._depth(tensors[1]) < self._depth(tensors[0]):
            # Vela computes the last operand first. Put the deeper one there, so that the other does
            # not wait in SRAM meanwhile.
            tensors[:2] = tensors[1], tensors[0]
        # Sums of 48 bits cannot be reshaped.
        keeps_rank = name in _FIXED_RANK_OPERATORS or tensors[0].type is Type.INT48
        added = 0 if keeps_rank else max(_RANK - len(shape), 0)
        if added:
            tensors = self._with_leading_axes(name, tensors, added)
            attributes = _with_shifted_axes(attributes, added)
        full_shape, stored = (1,) * added + shape, self.stored(type) if type else tensors[0].type
        result = Tensor(full_shape, stored, name, tensors, attributes)
        result.operands = [self._separated_if_needed(x, result) for x in tensors]
        if name == "TABLE":
            result.operands = self._reloading_table(*result.operands)
        self.add(result)
        self._depths[result] = 1 + max(map(self._depth, tensors))
        return self.reshape(result, shape) if added else result

    def constant(self, data: torch.Tensor, type: Type) -> Tensor:
        return super().constant(data, self.stored(type))

    def elementwise(self, name: str, *operands: Operand | int) -> Tensor:
        """Add an elementwise operator on int32. Python integers become constants."""
        shapes = [self.tensor(x).shape for x in operands if not isinstance(x, int)]
        tensors = [
            self.scalar(x, Type.INT32, len(shapes[0])) if isinstance(x, int) else x
            for x in operands
        ]
        tensors += [self.scalar(0, Type.INT8)] if name == "MUL" else []
        return self.operator(name, tensors, torch.broadcast_shapes(*shapes), Type.INT32)

    def arithmetic_select(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """Select between two int32 tensors by multiplying them by a condition that is 0 or 1."""
        parts = (
            self.elementwise("MUL", chosen, condition),
            self.elementwise("MUL", other, self.elementwise("SUB", 1, condition)),
        )
        return self.elementwise("ADD", *parts)

    def converted(self, operand: Operand, type: Type, is_unsigned: bool = False) -> Tensor:
        """Convert integers with a RESCALE, which Vela fuses into its neighbours, unlike a CAST."""
        return super().converted(operand, self.stored(type), is_unsigned)

    def as_int32(self, x: Value) -> Tensor:
        """Convert a value to int32. The bits of a uint8 are read as an int8."""
        if x.data is not None:
            data = x.data.view(torch.int8) if x.dtype == torch.uint8 else x.data
            return self.constant(data, Type.INT32)
        return self.converted(x, Type.INT32)

    def stored(self, type: Type) -> Type:
        """Return the type in which this NPU stores elements of a TOSA type."""
        return Type.INT8 if type is Type.BOOL and not self._npu.has_booleans else type

    def _loop_concat_operands(self, shape: tuple[int, ...]) -> list[Tensor]:
        """Return operands for a `concat` of an unrolled loop's steps that make Vela run them in
        order. Return an empty list if the current node is not such a `concat`.

        By default Vela begins with the last step and holds all others in memory meanwhile, and its
        compile time grows with the fourth power of their number. It begins with the first step if
        each operand comes from an operator of its own, and all are joined at once rather than in
        TOSA's groups of 64.
        """
        node = self.node
        if not node or node.op is not ops.concat or shape != node.output.type.max_shape:
            return []
        parts = list(map(self.tensor, node.inputs))
        is_chain = self._depth(parts[-1]) - self._depth(parts[0]) >= len(parts) - 1
        if len(parts) < _LEAST_LOOP_STEPS or not is_chain:
            return []

        for number, (value, x) in enumerate(zip(node.inputs, parts, strict=True)):
            if not value.is_constant and not _is_read_once(value):
                # The no-op replaces the copy that Vela would make, so it costs nothing.
                own = self._separated(self.reshape(x, _with_leading_ones(x.shape)))
                parts[number] = self.reshape(own, x.shape)
        return parts

    def _separated_if_needed(self, x: Tensor, reader: Tensor) -> Tensor:
        """Return an operand of `reader`, behind a no-op if Vela must not fuse the two operators."""
        source = before_views(x)
        is_isolated = self.node in self._isolated and can_be_separated(source, reader)
        if is_isolated or is_miscompiled_pair(source, reader, self._npu):
            return self._separated(x)
        if rescale := rescale_at_risk(source, reader, self._npu):
            self.risky_rescales.append(rescale)
            if len(self.risky_rescales) - 1 in self._separated_rescales:
                return self._separated(x)
        return x

    def _reloading_table(self, x: Tensor, entries: Tensor) -> list[Tensor]:
        """Return the operands for a TABLE, such that Vela reloads a table that was used before.

        On the smallest NPUs a transpose or a matrix product overwrites the table, and Vela does not
        notice. It does notice an unfused no-op, and of two no-ops in a row the second is never
        fused.
        """
        content = bytes(entries.data or b"")
        is_repeated = content in self._tables and self._npu.overwrites_tables
        self._tables.add(content)
        return [self._separated(self._separated(x)) if is_repeated else x, entries]

    def _separated(self, x: Tensor) -> Tensor:
        """Pass a tensor through a no-op, which keeps Vela from fusing its producer and reader."""
        if x.type is Type.BOOL:
            return super().operator("LOGICAL_OR", [x, x], x.shape)
        if x.type is Type.INT32:
            least = self.scalar(-(1 << 31), x.type, len(x.shape))
            return super().operator("MAXIMUM", [x, least], x.shape)
        width = x.size // math.prod(x.shape)
        low, high = (
            limit.to_bytes(width, "little", signed=True)
            for limit in (-(1 << 8 * width - 1), (1 << 8 * width - 1) - 1)
        )
        return super().operator("CLAMP", [x], x.shape, low=low, high=high)

    def _depth(self, tensor: Tensor) -> int:
        """Return the length of the longest chain of operators that leads to a tensor."""
        return self._depths.get(tensor, 0)

    def _with_leading_axes(self, name: str, operands: list[Tensor], added: int) -> list[Tensor]:
        count, entries = _DATA_OPERANDS.get(name, len(operands)), _NEW_AXIS_ENTRIES.get(name, [])
        data = [self.reshape(x, _with_leading_ones(x.shape)) for x in operands[:count]]
        shapes = [
            self.shape([*entry * added, *memoryview(x.data or b"").cast("q")])
            for entry, x in zip(entries, operands[count:], strict=False)
        ]
        return [*data, *shapes, *operands[count + len(shapes) :]]


def order_loop_outputs(region: Region) -> None:
    """Sort the outputs of a region that holds an unrolled loop, so that the largest is last.

    Vela computes the last output first. If that were the loop's final state, every step's result
    would wait in memory for the `concat` that joins them.
    """
    if any(
        node.op is ops.concat and len(node.inputs) >= _LEAST_LOOP_STEPS for node in region.nodes
    ):
        region.outputs.sort(key=lambda output: output.type.max_elements)


def _is_read_once(value: Value) -> bool:
    while value.only_user and (view := value.made_by(ops.reshape, ops.reinterpret)):
        value = view.inputs[0]
    return value.only_user is not None


def _with_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (_RANK - len(shape)) + shape


def _before_reshape(tensor: Tensor) -> Tensor:
    return tensor.operands[0] if tensor.operator == "RESHAPE" else tensor


def _with_shifted_axes(attributes: dict[str, Any], added: int) -> dict[str, Any]:
    if "axis" in attributes:
        return attributes | {"axis": attributes["axis"] + added}
    if "order" in attributes:
        return {"order": [*range(added), *(axis + added for axis in attributes["order"])]}
    return attributes
