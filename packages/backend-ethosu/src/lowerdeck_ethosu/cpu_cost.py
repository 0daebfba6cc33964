"""Estimates the instructions that a Cortex-M55 executes for the work that the NPU leaves to it."""

from dataclasses import dataclass

import torch

from lowerdeck.c_folder.kernels import quantize_by_reciprocal
from lowerdeck.ir import Node, Trait, ops
from lowerdeck.pte import RUNTIME_KERNELS

_PER_COPIED_BYTE = 0.6
_VIEWS = (ops.reshape, ops.reinterpret)
_QUANTIZING = (ops.quantize, quantize_by_reciprocal)
_CONVOLUTIONS = (ops.conv, ops.conv_transpose)
_PRODUCTS = (ops.linear, ops.matmul, ops.attention, ops.lstm, ops.gru, ops.rnn)
_FUNCTIONS = (
    *(ops.exp, ops.log, ops.sin, ops.cos, ops.tanh, ops.sigmoid, ops.erf, ops.gelu, ops.elu),
    *(ops.pow, ops.remainder, ops.floor_div, ops.aten),
)


def fallback_cost(node: Node) -> float:
    """Return the `Fallback.cost` of a node. All formats share it, and so decompose nodes alike.

    A conversion is free, since it only serves the model's inputs and outputs or another CPU kernel.
    """
    is_free = node.op in (*_VIEWS, *_QUANTIZING, ops.dequantize)
    return 0 if is_free else RUNTIME_KERNELS.cost(node)


@dataclass(frozen=True)
class Rates:
    """The instructions that one library of kernels takes for each unit of work."""

    kernels: str
    """What the report calls the library."""
    call: float
    quantized_element: float
    dequantized_element: float
    moved_element: float
    """For each element of a transpose, slice or other data movement that is not a plain copy."""
    step: float
    """For each addition, comparison or other simple step."""
    reduction_step: float
    """For each element that a pool, a sum or another reduction reads."""
    function: float
    """For each evaluation of `exp`, `tanh`, an integer division or the like."""
    product_mac: float
    convolution_mac: float
    convolution_tap: float
    """For each element of a convolution's result and each position in its window."""

    def instructions(self, node: Node) -> int:
        """Estimate the instructions that one node takes on these kernels."""
        if node.op in _VIEWS:
            return 0
        return round(self.call + self._work(node))

    def _work(self, node: Node) -> float:
        elements = max((y.type.max_elements for y in node.outputs), default=0)
        if node.op in _QUANTIZING:
            return self.quantized_element * elements
        if node.op is ops.dequantize:
            return self.dequantized_element * elements
        if node.op in (ops.take, ops.put):
            rows = node.inputs[2] if node.op is ops.put else node.output
            indices = node.inputs[1].type.max_elements
            return _PER_COPIED_BYTE * rows.type.max_bytes + self.function * indices
        if Trait.MOVEMENT in node.op.traits:
            return self.moved_element * elements
        if node.op in _CONVOLUTIONS:
            taps = node.arithmetic / node.inputs[1].type.max_shape[-1]
            return self.convolution_mac * node.arithmetic + self.convolution_tap * taps
        if node.op in _PRODUCTS:
            return self.product_mac * node.arithmetic + self.step * elements
        steps = max(node.arithmetic, elements)
        if node.op in (ops.softmax, ops.log_softmax):
            return self.function * elements + self.step * steps
        if Trait.REDUCTION in node.op.traits or node.op in (ops.max_pool, ops.avg_pool):
            return self.reduction_step * steps
        # The core has no 64-bit instructions.
        words = 2 if any(x.dtype == torch.int64 for x in node.inputs) else 1
        return (self.function if node.op in _FUNCTIONS else self.step) * steps * words


# The rates are from instruction counts of each library's kernels on QEMU's Cortex-M55, with GCC 12
# at -O2. A test holds those of our own C to such counts. For TensorFlow Lite Micro, only layers,
# conversions and data movement were counted, and the other rates are guesses.
PORTABLE_C = Rates(
    "our portable C",
    call=20,
    quantized_element=19,
    dequantized_element=7,
    moved_element=4,
    step=2.5,
    reduction_step=9,
    function=75,
    product_mac=3.8,
    convolution_mac=3.8,
    convolution_tap=1,
)
EXECUTORCH = Rates(
    "ExecuTorch's portable kernels",
    call=650,
    quantized_element=39,
    dequantized_element=7,
    moved_element=70,
    step=25,
    reduction_step=8,
    function=110,
    product_mac=8,
    convolution_mac=50,
    convolution_tap=0,
)
TFLITE_MICRO = Rates(
    "TensorFlow Lite Micro's reference kernels",
    call=300,
    quantized_element=55,
    dequantized_element=8,
    moved_element=7,
    step=10,
    reduction_step=20,
    function=100,
    product_mac=4.3,
    convolution_mac=4.5,
    convolution_tap=33,
)
