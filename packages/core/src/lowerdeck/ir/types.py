"""The type of a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Dim, Shape
from lowerdeck.ir.quantization import Quantization


def dtype_name(dtype: torch.dtype) -> str:
    """Return a type's name without its module, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor's elements in row-major order. A dense tensor is not copied."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


@dataclass(frozen=True)
class TensorType:
    """An element type and a shape. Data is always dense and in row-major order."""

    dtype: torch.dtype
    shape: Shape
    quant: Quantization | None = None
    """How the stored elements represent float32 numbers, or None if the tensor is not quantized."""

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        """Return the type of a torch tensor."""
        return TensorType(tensor.dtype, tuple(tensor.shape))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        """Return this type with another shape."""
        return TensorType(self.dtype, tuple(shape), self.quant)

    def quantized(self, quant: Quantization | None) -> TensorType:
        """Return this type with another quantization, or dequantized if `quant` is None."""
        return TensorType(quant.dtype, self.shape, quant) if quant else self.real

    @property
    def real(self) -> TensorType:
        """The dequantized type: float32 if this type is quantized, and else this type itself."""
        return TensorType(torch.float32, self.shape) if self.quant else self

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @functools.cached_property
    def is_static(self) -> bool:
        """True if every size is known at compile time."""
        return all(isinstance(size, int) for size in self.shape)

    @functools.cached_property
    def max_shape(self) -> tuple[int, ...]:
        """The shape with each dynamic size at its upper bound."""
        return tuple(size if isinstance(size, int) else dims.upper(size) for size in self.shape)

    @functools.cached_property
    def depends_on_data(self) -> bool:
        """True if a size depends on a tensor's values, and not only on the model's input shapes."""
        return not self.is_static and any(map(dims.depends_on_data, self.shape))

    @property
    def max_elements(self) -> int:
        """The number of elements at the largest shape."""
        return math.prod(self.max_shape)

    @functools.cached_property
    def max_bytes(self) -> int:
        """The number of bytes at the largest shape."""
        return self.max_elements * self.dtype.itemsize

    def with_ranges(self) -> str:
        """Format the type for users, with the range of each dynamic size: `float32[1, 2..128]`."""
        sizes = (
            size if isinstance(size, int) else "{}..{}".format(*dims.bounds(size))
            for size in self.shape
        )
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, sizes))}]"

    def __str__(self) -> str:
        quant = f"<{self.quant}>" if self.quant else ""
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]{quant}"
