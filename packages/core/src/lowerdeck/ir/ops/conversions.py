"""Conversions between real and quantized tensors.

Every operator dequantizes its operands and quantizes its result, so most of these only have to
name the type of their result.
"""

import torch

from lowerdeck.ir.op import Trait, operator, require
from lowerdeck.ir.quantization import Quantization
from lowerdeck.ir.types import TensorType


def _quantize_type(x: TensorType, *, to: Quantization) -> TensorType:
    require(x.dtype == torch.float32, "only float32 and quantized tensors can be quantized")
    return x.quantized(to)


@operator(_quantize_type)
def quantize(x: torch.Tensor, *, to: Quantization) -> torch.Tensor:
    """Convert a float32 tensor to a quantized one, or a quantized one to another scale."""
    return x


@operator(lambda x: x)
def dequantize(x: torch.Tensor) -> torch.Tensor:
    """Convert a quantized tensor to float32."""
    return x


def _reinterpret_type(x: TensorType, *, to: Quantization | None) -> TensorType:
    require(to is None or to.dtype == x.dtype, "the stored type changes")
    return TensorType(x.dtype, x.shape, to)


@operator(_reinterpret_type, Trait.STORED)
def reinterpret(x: torch.Tensor, *, to: Quantization | None) -> torch.Tensor:
    """The same stored integers under another quantization, or under none."""
    return x


@operator(lambda x, to: x, Trait.ELEMENTWISE)
def fake_quantize(x: torch.Tensor, *, to: Quantization) -> torch.Tensor:
    """Round as a quantization would, and stay in float32: how PT2E models mark their scales."""
    return to.dequantize(to.quantize(x))
