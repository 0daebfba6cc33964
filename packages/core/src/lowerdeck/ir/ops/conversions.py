"""Conversions between float and quantized tensors.

The interpreter dequantizes every operator's operands and quantizes its result, so most of these
operators only have to state the type of their result.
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
    """Give the stored integers another quantization, or none, without changing them."""
    return x


@operator(lambda x, to: x, Trait.ELEMENTWISE)
def fake_quantize(x: torch.Tensor, *, to: Quantization) -> torch.Tensor:
    """Quantize and dequantize again: the Q/DQ pair that gives a scale in a pre-quantized model."""
    return to.dequantize(to.quantize(x))
