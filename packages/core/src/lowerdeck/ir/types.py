"""The type of a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Dim, Shape
from lowerdeck.ir.quantization import Quantization


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in row-major order. Dense tensors are not copied."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


@dataclass(frozen=True)
class TensorType:
    """An element type and a shape. Data is always dense and in row-major order."""

    dtype: torch.dtype
    shape: Shape
    quant: Quantization | None = None
    """How the elements, which are stored as `dtype`, stand for float32 numbers."""

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tensor.dtype, tuple(tensor.shape))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return replace(self, shape=tuple(shape))

    def quantized(self, quant: Quantization | None) -> TensorType:
        return TensorType(quant.dtype, self.shape, quant) if quant else self.real

    @property
    def real(self) -> TensorType:
        """The type of the numbers that the elements stand for."""
        return TensorType(torch.float32, self.shape) if self.quant else self

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @functools.cached_property
    def max_shape(self) -> tuple[int, ...]:
        """The shape with each dynamic size at its bound."""
        return tuple(size if isinstance(size, int) else dims.upper(size) for size in self.shape)

    @functools.cached_property
    def depends_on_data(self) -> bool:
        """Whether a tensor's values, and not the shapes of the model's inputs, decide a size."""
        return not self.is_static and any(
            symbol.from_data for size in self.shape for symbol in dims.symbols(size)
        )

    @property
    def max_elements(self) -> int:
        return math.prod(self.max_shape)

    @property
    def max_bytes(self) -> int:
        return self.max_elements * self.dtype.itemsize

    def with_ranges(self) -> str:
        """As users read it: `float32[1, 2..128, 384]`."""
        sizes = (
            size if isinstance(size, int) else "{}..{}".format(*dims.bounds(size))
            for size in self.shape
        )
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, sizes))}]"

    def __str__(self) -> str:
        quant = f"<{self.quant}>" if self.quant else ""
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]{quant}"
