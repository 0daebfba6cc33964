"""Chains XNNPACK nodes, for operators whose single node mishandles infinity or NaN."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.ir import Quantization, TensorType, Value
from lowerdeck_xnnpack.emitter import GraphEmitter

_UNIT_SCALE_INT8 = Quantization(torch.int8)
_SENTINEL = 37.0
"""An arbitrary int8 value that no processor quantizes a NaN to."""


@dataclass(frozen=True)
class GraphTensor:
    """A tensor in the delegate's graph. Each method appends a node that reads it."""

    out: GraphEmitter
    id: int
    type: TensorType

    @staticmethod
    def of(out: GraphEmitter, value: Value) -> "GraphTensor":
        return GraphTensor(out, out.id(value), value.type)

    def unary(self, kind: str, type: TensorType | None = None, **fields: Any) -> "GraphTensor":
        """Apply a node of one input. `type` is that of the result, if it differs."""
        return self._append(kind, type, input=self.id, **fields)

    def binary(
        self, kind: str, other: "GraphTensor | float", type: TensorType | None = None
    ) -> "GraphTensor":
        """Apply a node of two inputs. `type` is that of the result, if it differs."""
        right = (
            other.id if isinstance(other, GraphTensor) else self.out.constant(torch.tensor(other))
        )
        return self._append(kind, type, left=self.id, right=right)

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "GraphTensor":
        """Limit the tensor to a range. A NaN passes through, on x86 and on Arm."""
        return self.unary("clamp", limits=(low, high))

    def only_nan(self) -> "GraphTensor":
        """Return NaN where the tensor is NaN, and 0 elsewhere. Adding it restores a lost NaN."""
        return self.clamp(0.0, 0.0)

    def is_nan(self) -> "GraphTensor":
        """Return 1 where the tensor is NaN, and 0 elsewhere.

        XNNPACK has no comparison, but quantizing turns a NaN into zero or a limit of the range.
        """
        quantized = self.clamp(_SENTINEL, _SENTINEL).unary(
            "convert", self.type.quantized(_UNIT_SCALE_INT8)
        )
        change = quantized.unary("convert", self.type).binary("subtract", _SENTINEL)
        return change.unary("abs").clamp(high=1.0)

    def finish(self, kind: str, other: "GraphTensor", result: Value) -> None:
        """Append the last node, which computes `result` and fuses any clamp that follows it."""
        self.out.node_with_clamp(kind, result, left=self.id, right=other.id)

    def number(self, number: float) -> "GraphTensor":
        """Add a scalar constant to the same graph."""
        return GraphTensor(
            self.out, self.out.constant(torch.tensor(number)), self.type.with_shape(())
        )

    def _append(self, kind: str, type: TensorType | None, **fields: Any) -> "GraphTensor":
        result = GraphTensor(self.out, self.out.temporary(type or self.type), type or self.type)
        self.out.node(kind, **fields, output=result.id)
        return result
