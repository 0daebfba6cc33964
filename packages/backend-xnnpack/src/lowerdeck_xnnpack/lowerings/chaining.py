"""Builds an operator from several XNNPACK nodes, where one alone mishandles special values."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.ir import Quantization, TensorType, Value
from lowerdeck_xnnpack.emitter import GraphEmitter

_WHOLE_STEPS = Quantization(torch.int8)
_MARK = 37.0
"""Any step that no processor quantizes a NaN to."""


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
        """Limit to a range. A NaN stays, on x86 as on Arm."""
        return self.unary("clamp", limits=(low, high))

    def only_nan(self) -> "GraphTensor":
        """NaN where this is NaN, and zero elsewhere. Adding it restores a NaN that a node lost."""
        return self.clamp(0.0, 0.0)

    def is_nan(self) -> "GraphTensor":
        """1 where this is NaN, and 0 elsewhere.

        XNNPACK has no comparison. But quantizing turns NaN into zero or an end of the range.
        """
        steps = self.clamp(_MARK, _MARK).unary("convert", self.type.quantized(_WHOLE_STEPS))
        change = steps.unary("convert", self.type).binary("subtract", _MARK)
        return change.unary("abs").clamp(high=1.0)

    def finish(self, kind: str, other: "GraphTensor", result: Value) -> None:
        """Compute `result` by an arithmetic node, which takes over a clamp that follows."""
        self.out.node_with_clamp(kind, result, left=self.id, right=other.id)

    def number(self, number: float) -> "GraphTensor":
        """A constant of rank 0 in the same graph."""
        return GraphTensor(
            self.out, self.out.constant(torch.tensor(number)), self.type.with_shape(())
        )

    def _append(self, kind: str, type: TensorType | None, **fields: Any) -> "GraphTensor":
        result = GraphTensor(self.out, self.out.temporary(type or self.type), type or self.type)
        self.out.node(kind, **fields, output=result.id)
        return result
