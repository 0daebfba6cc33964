"""The types of an operator's results, quantized ones included.

Type rules see real types. A result is then quantized as its builder says, or else as its operand
is if the operator only selects elements, or else it is float32.
"""

import enum
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.ir.op import Attrs, Op, Trait
from lowerdeck.ir.quantization import Quantization
from lowerdeck.ir.types import TensorType


class Default(enum.Enum):
    INFERRED = enum.auto()


INFERRED = Default.INFERRED

_SELECTING = {"max_pool", "amax", "amin", "clamp", "maximum", "minimum", "where"}


def selects(op: Op) -> bool:
    """Whether each result element is an operand's or a constant, so that no new scale is needed."""
    return Trait.MOVEMENT in op.traits or op.qualified_name in _SELECTING


def infer_types(
    op: Op,
    operands: Sequence[TensorType],
    attrs: Attrs,
    quant: Quantization | Default | None = INFERRED,
) -> Sequence[TensorType]:
    is_plain = Trait.STORED in op.traits or not any(type.quant for type in operands)
    inferred = op.infer(*(operands if is_plain else (t.real for t in operands)), **vars(attrs))
    types = (inferred,) if isinstance(inferred, TensorType) else inferred
    if quant is INFERRED:
        quant = None if is_plain or not selects(op) else _kept(op, operands, attrs, types[0])
    if quant is None or Trait.STORED in op.traits:
        return types
    return [type.quantized(quant) if type.dtype == torch.float32 else type for type in types]


def _kept(
    op: Op, operands: Sequence[TensorType], attrs: Attrs, result: TensorType
) -> Quantization | None:
    quant, *others = {type.quant for type in operands if type.real.dtype == torch.float32}
    if others or quant is None or quant.is_dynamic:
        return None
    if quant.axis is None:
        return quant
    if quant.block:
        return None
    axis, source = quant.axis, operands[0].shape
    if op.qualified_name == "transpose":
        return replace(quant, axis=attrs.order.index(axis))
    if op.qualified_name == "slice":
        kept = quant.scales[attrs.starts[axis] :: attrs.steps[axis]][: attrs.sizes[axis]]
        return quant.with_scales(kept, axis)
    if op.qualified_name == "pad" and attrs.value != 0:
        return None
    axis_stays = source[: axis + 1] == result.shape[: axis + 1]
    return quant if op.qualified_name in ("reshape", "pad") and axis_stays else None
