"""How stored numbers represent real ones: real = (stored - zero point) * scale."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch


@dataclass(frozen=True)
class Quantization:
    """How a tensor is quantized: per tensor, per channel, per block, or dynamically at run time.

    With a floating-point `dtype` there is no scale: a float32 tensor is stored in a narrower type.
    """

    dtype: torch.dtype
    """The type in which the elements are stored."""
    scale: float = 1.0
    """The scale of the whole tensor, where it has only one. It is rounded to float32."""
    zero_point: int = 0
    """The stored integer that represents 0.0."""
    axis: int | None = None
    """The axis with a scale for each index. If dynamic, each row after this axis has its own scale.
    """
    block: int | None = None
    """The number of adjacent columns in each row of a matrix that share a scale."""
    bits: int | None = None
    """The number of bits that are used, if that is less than `dtype` has."""
    is_dynamic: bool = False
    """True if the scales are computed at run time, from each tensor's own range."""
    packed_scales: bytes = field(default=b"", repr=False)
    """The scales of the channels or blocks. As bytes they hash once, and compare quickly."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", float(np.float32(self.scale)))

    def with_scales(self, scales: torch.Tensor, axis: int = 0) -> Quantization:
        """Return a copy with a scale for each channel along `axis`, or for each block."""
        return replace(self, scale=1.0, axis=axis, packed_scales=scales.float().numpy().tobytes())

    def shifted_to(self, dtype: torch.dtype) -> Quantization:
        """Return the equivalent quantization in `dtype`, of the same width but other signedness."""
        shift = Quantization(dtype).limits[0] - self.limits[0]
        return replace(self, dtype=dtype, zero_point=self.zero_point + shift)

    @property
    def is_per_tensor(self) -> bool:
        """True if one fixed scale applies to the whole tensor."""
        return self.axis is None and not self.is_dynamic

    @property
    def scales(self) -> torch.Tensor:
        """All scales, as a float32 vector."""
        if not self.packed_scales:
            return torch.tensor([self.scale])
        return torch.frombuffer(bytearray(self.packed_scales), dtype=torch.float32)

    @property
    def width(self) -> int:
        """The number of bits in each stored number."""
        return self.bits or 8 * self.dtype.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer that can be stored."""
        least = -(1 << self.width - 1) if self.dtype.is_signed else 0
        return least, least + (1 << self.width) - 1

    def quantize(self, real: torch.Tensor) -> torch.Tensor:
        """Round to the nearest stored numbers, saturating at the limits. NaN is treated as 0.0."""
        if self.dtype.is_floating_point:
            return real.to(self.dtype)
        if self.is_dynamic:
            return self._round_dynamically(real)
        # Float32 cannot hold every integer of more than 24 bits.
        exact = real.double() if self.width > 16 else real.float()
        steps = (self._grouped(exact) / self._scales_for(real)).nan_to_num_(0.0).round_()
        return steps.add_(self.zero_point).clamp_(*self.limits).to(self.dtype).reshape(real.shape)

    def dequantize(self, stored: torch.Tensor) -> torch.Tensor:
        """Return the float32 numbers that stored numbers represent."""
        if self.dtype.is_floating_point or self.is_dynamic:
            return stored.float()
        # Working in place keeps a large weight to one float copy.
        steps = self._grouped(stored.to(torch.float32, copy=True).sub_(self.zero_point))
        return steps.mul_(self._scales_for(stored)).reshape(stored.shape)

    def _grouped(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1, self.block) if self.block else tensor

    def _scales_for(self, tensor: torch.Tensor) -> torch.Tensor | float:
        if self.axis is None:
            return self.scale
        return self.scales.reshape(-1, *[1] * (1 if self.block else tensor.dim() - 1 - self.axis))

    def _round_dynamically(self, real: torch.Tensor) -> torch.Tensor:
        """Round as dynamic quantization does, but stay in float, since no type holds the scales."""
        rows = real.flatten(0 if self.axis is None else self.axis + 1)
        low, high = rows.amin(-1, True).clamp(max=0), rows.amax(-1, True).clamp(min=0)
        steps = (1 << self.width) - 1
        scale = ((high - low) / steps).clamp(min=torch.finfo(torch.float32).tiny)
        first = (low / scale).round()
        return ((rows / scale).round().clamp(first, first + steps) * scale).reshape(real.shape)

    def __str__(self) -> str:
        width = f"{self.bits} bits, " if self.bits else ""
        if self.dtype.is_floating_point:
            return "for float32"
        if self.is_dynamic:
            return "dynamic"
        if self.block:
            return f"{width}scales per block of {self.block}"
        if self.axis is not None:
            return f"{width}scales along axis {self.axis}"
        return f"{width}scale {self.scale:.6g}, zero point {self.zero_point}"
