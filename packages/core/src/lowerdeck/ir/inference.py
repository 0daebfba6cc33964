"""Infers the types of an operator's results, including their quantization.

An operator's type rule sees quantized operands as float32. Its result then gets the quantization
that the builder was given. Without one, an operator that only selects elements keeps its operand's
quantization, and any other gives float32.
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
    """Return whether an operator only selects elements or constants, and so needs no new scale."""
    return Trait.MOVEMENT in op.traits or op.qualified_name in _SELECTING


def infer_types(
    op: Op,
    operands: Sequence[TensorType],
    attrs: Attrs,
    quant: Quantization | Default | None = INFERRED,
) -> Sequence[TensorType]:
    """Return the types of an operator's results. Float32 ones get the quantization `quant`."""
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
    """Return the operands' quantization as it applies to the result, or None if it does not."""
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
