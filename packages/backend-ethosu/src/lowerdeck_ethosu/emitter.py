"""Writes a region as the TOSA graph that Vela is given."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from lowerdeck.backend import Region
from lowerdeck.ir import Node, TensorType, Value, ops
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.workarounds.known_faults import (
    before_views,
    can_be_separated,
    is_miscompiled_pair,
    rescale_at_risk,
)
from lowerdeck_tosa.api import TYPES, GraphEmitter, Operand, Tensor, Type

_SINGLE_ROUND = 1
PROPAGATE_NAN = 1

_RANK = 4
_MANY_STEPS = 16
_COMMUTATIVE = ("ADD", "MUL", "MAXIMUM", "MINIMUM")
_OF_FIXED_RANK = ("ARGMAX", "GATHER", "IDENTITY", "MATMUL", "RESHAPE", "SCATTER")
_DATA_OPERANDS = {"MUL": 2, "NEGATE": 1, "PAD": 1, "RESCALE": 1, "SLICE": 1, "TABLE": 1, "TILE": 1}
"""How many operands have the result's axes, where not all do."""
_FOR_A_NEW_AXIS: dict[str, list[tuple[int, ...]]] = {
    "PAD": [(0, 0)],
    "SLICE": [(0,), (1,)],
    "TILE": [(1,)],
}
"""What each shape operand says of a leading axis of size 1."""


def delegate_io_type(type: TensorType) -> TensorType:
    """The NPU has no int64, so it takes each as a pair of int32s, the low half first."""
    return TensorType(torch.int32, (type.max_elements, 2)) if type.dtype == torch.int64 else type


class NpuEmitter(GraphEmitter):
    """Shapes the graph for Vela, without changing what it computes.

    Where the NPU has no booleans, they are int8s that hold 0 or 1, which is the same bytes. And
    operators get four axes, since Vela copies a tensor that is read in two shapes, even if they
    differ only in leading ones.
    """

    def __init__(self, npu: Npu, guarded: set[int], isolated: set[Node]) -> None:
        super().__init__()
        self.at_risk: list[Tensor] = []
        """Rescales, once for each move beside them. `guarded` says which to keep apart."""
        self._npu, self._guarded, self._isolated = npu, guarded, isolated
        self._tables: set[bytes] = set()
        self._reshaped: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._depths: dict[Tensor, int] = {}

    def input(self, name: str, value: Value) -> Tensor:
        seen = delegate_io_type(value.type)
        shape = _with_leading_ones(seen.max_shape)
        entry = Tensor(shape, self.stored(TYPES[seen.dtype]), name=name)
        if seen is value.type:
            self.bind(value, entry)
        else:
            self.bind_pairs(value, entry)
        return entry

    def output(self, value: Value) -> Tensor:
        result = self.tensor(value)
        if value.made_by(ops.join_words):
            result = self.pairs(value)
        elif value.dtype == torch.int64:
            # A rescale that two operators read through a reshape would get the wrong shape.
            if before_views(result).operator == "RESCALE":
                result = self._separated(before_views(result))
            low = self.reshape(result, (value.type.max_elements, 1))
            high = self.elementwise("MAXIMUM", self.elementwise("MINIMUM", low, 0), -1)
            result = self.operator("CONCAT", [low, high], (low.shape[0], 2), axis=1)
        # The delegate only counts bytes.
        result = _before_reshape(result)
        # Vela turns an output's true from -1 into 1, for the operators that read it too.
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
            # Vela's own form of this goes wrong beside a reshape.
            condition = self.operator("CAST", tensors[:1], tensors[0].shape, Type.INT32)
            return self.blended(condition, *tensors[1:])
        if name == "CONCAT":
            tensors = self._steps_in_order(shape) or tensors
        if name in _COMMUTATIVE and 0 < 2 * self._depth(tensors[1]) < self._depth(tensors[0]):
            # Vela computes the last operand first, which would wait in SRAM all through the other.
            tensors[:2] = tensors[1], tensors[0]
        # Sums of 48 bits cannot be reshaped.
        keeps_rank = name in _OF_FIXED_RANK or tensors[0].type is Type.INT48
        added = 0 if keeps_rank else max(_RANK - len(shape), 0)
        if added:
            tensors = self._with_leading_axes(name, tensors, added)
            attributes = _renumbered(attributes, added)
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
        """Arithmetic on int32. Numbers become constants."""
        shapes = [self.tensor(x).shape for x in operands if not isinstance(x, int)]
        tensors = [
            self.scalar(x, Type.INT32, len(shapes[0])) if isinstance(x, int) else x
            for x in operands
        ]
        tensors += [self.scalar(0, Type.INT8)] if name == "MUL" else []
        extras = {"nan_mode": PROPAGATE_NAN} if name in ("MAXIMUM", "MINIMUM") else {}
        return self.operator(name, tensors, torch.broadcast_shapes(*shapes), Type.INT32, **extras)

    def blended(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """A choice between int32s as arithmetic, by a condition that is 0 or 1."""
        parts = (
            self.elementwise("MUL", chosen, condition),
            self.elementwise("MUL", other, self.elementwise("SUB", 1, condition)),
        )
        return self.elementwise("ADD", *parts)

    def converted(self, operand: Operand, type: Type, is_unsigned: bool = False) -> Tensor:
        """The same numbers in another width, which must hold them. Vela fuses this, unlike CAST."""
        x, type = self.tensor(operand), self.stored(type)
        if x.type == type:
            return x
        unit_scale = self.scalar(1 << 30, Type.INT32), self.scalar(30, Type.INT8)
        zero_points = self.scalar(0, x.type), self.scalar(0, type)
        mode = {"is_32_bit": True, "rounding": _SINGLE_ROUND, "input_unsigned": is_unsigned}
        return self.operator("RESCALE", [x, *unit_scale, *zero_points], x.shape, type, **mode)

    def widened(self, x: Value) -> Tensor:
        """In int32. The bits of a uint8 count as an int8."""
        if x.data is not None:
            data = x.data.view(torch.int8) if x.dtype == torch.uint8 else x.data
            return self.constant(data, Type.INT32)
        return self.converted(x, Type.INT32)

    def stored(self, type: Type) -> Type:
        return Type.INT8 if type is Type.BOOL and not self._npu.has_booleans else type

    def _steps_in_order(self, shape: tuple[int, ...]) -> list[Tensor]:
        """All operands of a long `concat` whose each part needs the one before, as a loop's do.

        Left alone, Vela begins with the last part and holds all others in memory meanwhile, and its
        time grows with the fourth power of their number. It begins with the first if each part has
        an operator to itself, and all are joined at once, not in TOSA's groups of 64.
        """
        node = self.node
        if not node or node.op is not ops.concat or shape != node.output.type.max_shape:
            return []
        parts = list(map(self.tensor, node.inputs))
        is_chain = self._depth(parts[-1]) - self._depth(parts[0]) >= len(parts) - 1
        if len(parts) < _MANY_STEPS or not is_chain:
            return []

        for number, (value, x) in enumerate(zip(node.inputs, parts, strict=True)):
            if not value.is_constant and not _is_read_once(value):
                # This takes the place of the copy, so it costs nothing.
                own = self._separated(self.reshape(x, _with_leading_ones(x.shape)))
                parts[number] = self.reshape(own, x.shape)
        return parts

    def _separated_if_needed(self, x: Tensor, reader: Tensor) -> Tensor:
        source = before_views(x)
        is_isolated = self.node in self._isolated and can_be_separated(source, reader)
        if is_isolated or is_miscompiled_pair(source, reader, self._npu):
            return self._separated(x)
        if rescale := rescale_at_risk(source, reader, self._npu):
            self.at_risk.append(rescale)
            if len(self.at_risk) - 1 in self._guarded:
                return self._separated(x)
        return x

    def _reloading_table(self, x: Tensor, entries: Tensor) -> list[Tensor]:
        """Vela forgets that a transpose or a matrix product destroys a table, and would not load
        it again. Of two idle operators, the second cannot be fused, and that one it notices.
        """
        content = bytes(entries.data or b"")
        is_repeated = content in self._tables and self._npu.overwrites_tables
        self._tables.add(content)
        return [self._separated(self._separated(x)) if is_repeated else x, entries]

    def _separated(self, x: Tensor) -> Tensor:
        """The same numbers, from an operator of their own."""
        if x.type is Type.BOOL:
            return super().operator("LOGICAL_OR", [x, x], x.shape)
        if x.type is Type.INT32:
            least = self.scalar(-(1 << 31), x.type, len(x.shape))
            return super().operator("MAXIMUM", [x, least], x.shape, nan_mode=PROPAGATE_NAN)
        width = x.size // math.prod(x.shape)
        low, high = (
            limit.to_bytes(width, "little", signed=True)
            for limit in (-(1 << 8 * width - 1), (1 << 8 * width - 1) - 1)
        )
        return super().operator("CLAMP", [x], x.shape, low=low, high=high, nan_mode=PROPAGATE_NAN)

    def _depth(self, tensor: Tensor) -> int:
        """The longest run of operators that leads to a tensor."""
        return self._depths.get(tensor, 0)

    def _with_leading_axes(self, name: str, operands: list[Tensor], added: int) -> list[Tensor]:
        count, entries = _DATA_OPERANDS.get(name, len(operands)), _FOR_A_NEW_AXIS.get(name, [])
        data = [self.reshape(x, _with_leading_ones(x.shape)) for x in operands[:count]]
        shapes = [
            self.shape([*entry * added, *memoryview(x.data or b"").cast("q")])
            for entry, x in zip(entries, operands[count:], strict=False)
        ]
        return [*data, *shapes, *operands[count + len(shapes) :]]


def put_history_last(region: Region) -> None:
    """Order the outputs of a region with an unrolled loop so that the largest is the last.

    Vela computes the last output first. If that were a final state, every step's result would wait
    in memory for the `concat` that joins them into the history.
    """
    if any(node.op is ops.concat and len(node.inputs) >= _MANY_STEPS for node in region.nodes):
        region.outputs.sort(key=lambda output: output.type.max_elements)


def _is_read_once(value: Value) -> bool:
    while value.only_user and (view := value.made_by(ops.reshape, ops.reinterpret)):
        value = view.inputs[0]
    return value.only_user is not None


def _with_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (_RANK - len(shape)) + shape


def _before_reshape(tensor: Tensor) -> Tensor:
    return tensor.operands[0] if tensor.operator == "RESHAPE" else tensor


def _renumbered(attributes: dict[str, Any], added: int) -> dict[str, Any]:
    if "axis" in attributes:
        return attributes | {"axis": attributes["axis"] + added}
    if "order" in attributes:
        return {"order": [*range(added), *(axis + added for axis in attributes["order"])]}
    return attributes
