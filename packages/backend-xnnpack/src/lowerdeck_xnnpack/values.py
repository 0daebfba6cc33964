"""Describes a tensor's element type and quantization in XNNPACK's schema."""

from collections.abc import Callable
from typing import Any

import torch

from lowerdeck.ir import Quantization, TensorType
from lowerdeck_xnnpack import schema

_INT4_OFFSET = 8


def describe(
    type: TensorType, fields: dict[str, Any], store: Callable[[torch.Tensor], int]
) -> tuple[str, dict[str, Any]]:
    """Return the kind and the fields of a tensor's entry in the schema's union of values.

    `store` adds a constant to the file and returns its index.
    """
    quant = type.quant
    if quant is None or quant.dtype.is_floating_point:
        # The delegate widens 32-bit indices itself when the caller's tensor is int64.
        dtype = torch.int32 if type.dtype == torch.int64 else type.dtype
        return "tensor", fields | {"datatype": schema.DATATYPES[dtype]}
    kind, parameters = _parameters(quant, type.rank, store)
    tensor = fields | {"datatype": schema.QUANTIZED_DATATYPES[kind, quant.dtype, quant.width]}
    return "quantized", {"tensor": tensor, "parameters": (kind, parameters)}


def as_stored(data: torch.Tensor, quant: Quantization | None) -> torch.Tensor:
    """Return a constant as it is stored. 4-bit weights are packed two to a byte, low first."""
    if quant is None or quant.width != 4:
        return data
    halves = (data + _INT4_OFFSET).to(torch.uint8)
    return halves[:, ::2] | halves[:, 1::2] << 4


def _parameters(
    quant: Quantization, rank: int, store: Callable[[torch.Tensor], int]
) -> tuple[str, dict[str, Any]]:
    if quant.is_dynamic:
        return "dynamic", {"shared_axes": rank if quant.axis is None else rank - 1 - quant.axis}
    if quant.axis is None:
        return "per_tensor", {"scale": quant.scale, "zero_point": quant.zero_point}
    if quant.block:
        scales = quant.scales.bfloat16()
        return "per_block", {
            "scales": [],
            "block": quant.block,
            "constant": store(scales),
            "count": len(scales),
        }
    return "per_channel", {"scales": quant.scales.tolist(), "axis": quant.axis}
