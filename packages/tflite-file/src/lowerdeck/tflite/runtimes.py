"""The two runtimes that read a `.tflite`, and how each one stores the IR's types."""

from dataclasses import dataclass

import torch

from lowerdeck.ir import Quantization, TensorType


@dataclass(frozen=True)
class Runtime:
    """An interpreter of `.tflite` files. Its kernels decide which operators a file may hold."""

    name: str
    is_micro: bool

    def stored(self, type: TensorType) -> TensorType:
        """Return the type of the tensor that holds a value of the IR."""
        if type.quant and type.quant.is_dynamic:
            # A layer with quantized weights quantizes its float input itself.
            return type.real
        if self.is_micro and type.dtype == torch.int64 and not type.quant:
            return TensorType(torch.int32, type.shape)
        if self.is_micro and type.dtype == torch.uint8 and not type.quant:
            # Micro reads uint8 only in the kernels that convert quantized tensors.
            return type.quantized(Quantization(torch.uint8))
        return type


LITERT = Runtime("LiteRT", is_micro=False)
"""The stock interpreter for phones and laptops, with or without its XNNPACK delegate."""
MICRO = Runtime("TensorFlow Lite Micro", is_micro=True)
"""The interpreter for microcontrollers. It has static shapes, and holds int64 values as int32."""
