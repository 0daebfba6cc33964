"""Reads the tensor subclasses in which torchao's `quantize_` keeps a weight's integers and scales.

They are recognized by their attributes, so that compiling needs no torchao.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


@dataclass(frozen=True)
class InputRounding:
    """How a layer rounds its input to 8-bit integers."""

    is_symmetric: bool = False
    is_per_row: bool = True
    limits: tuple[int, int] = (-128, 127)
    scale: torch.Tensor | None = None
    """The fixed scale, or None if each call computes one from the input's range."""
    zero_point: torch.Tensor | None = None


@dataclass(frozen=True)
class IntegerWeight:
    """A weight as (integers - zero point) * scale, and what its layer does to its input."""

    integers: torch.Tensor
    scales: torch.Tensor
    """A float32 scale for each block. It has the weight's rank, and counts blocks on each axis."""
    zero_points: torch.Tensor
    input_rounding: InputRounding | None
    input_factors: torch.Tensor | None
    """The factors by which the layer first multiplies its input, as after SmoothQuant or AWQ."""

    def per_element(self, per_block: torch.Tensor) -> torch.Tensor:
        """Repeat the scales or zero points so that they broadcast against the weight."""
        for axis, (count, size) in enumerate(
            zip(per_block.shape, self.integers.shape, strict=True)
        ):
            per_block = per_block.repeat_interleave(size // count, axis) if count > 1 else per_block
        return per_block

    def steps(self) -> torch.Tensor:
        """Return the integers less their zero points, in float32."""
        return self.integers.float() - self.per_element(self.zero_points)

    def real(self) -> torch.Tensor:
        """Return the float32 numbers that the weight represents."""
        return self.steps() * self.per_element(self.scales)


def read_integer_weight(tensor: Any) -> IntegerWeight | None:
    """Return a quantized tensor's parts, or None for a plain tensor or an unknown format."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    weight: Any = tensor
    integers, scales = getattr(weight, "qdata", None), getattr(weight, "scale", None)
    if integers is None or scales is None or not hasattr(weight, "block_size"):
        return None
    if integers.dtype != torch.int8 or integers.shape != weight.shape or not integers.is_cpu:
        return None
    blocks = [size // block for size, block in zip(weight.shape, weight.block_size, strict=True)]
    zero_points = getattr(weight, "zero_point", None)
    if getattr(weight, "activation_quantization", None) not in (None, "int8_asym_per_token"):
        return None
    return IntegerWeight(
        integers.detach(),
        scales.detach().float().reshape(blocks),
        torch.zeros(blocks) if zero_points is None else zero_points.float().reshape(blocks),
        _input_rounding(weight),
        getattr(weight, "act_pre_scale", None),
    )


def _input_rounding(weight: Any) -> InputRounding | None:
    if getattr(weight, "activation_quantization", None):
        return InputRounding()
    settings = getattr(weight, "act_quant_kwargs", None)
    if settings is None:
        return None
    return InputRounding(
        is_symmetric=settings.mapping_type.name != "ASYMMETRIC",
        is_per_row=type(settings.granularity).__name__ != "PerTensor",
        limits=(-64, 63) if getattr(settings, "reduce_range", False) else (-128, 127),
        scale=getattr(weight, "act_quant_scale", None),
        zero_point=getattr(weight, "act_quant_zero_point", None),
    )
