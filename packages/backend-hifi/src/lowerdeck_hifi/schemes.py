"""What gets quantized. With float ends the core has an FPU, and with integer ones it may not."""

from dataclasses import replace

import torch

from lowerdeck.backend import Scheme
from lowerdeck.ir import Node, Quantization, Trait, ops
from lowerdeck.passes import integer
from lowerdeck_hifi.lowerings.windows import has_integer_kernel

_WEIGHTS = {
    # nnlib's unsigned kernels take one scale for a whole tensor.
    torch.uint8: Quantization(torch.uint8, zero_point=128),
    torch.int8: Quantization(torch.int8, axis=0),
    torch.int16: Quantization(torch.int8, axis=0),
}
_RECURRENT = ("lstm", "lstm_cell", "gru", "gru_cell")
_CHEAP_IN_INTEGERS = (
    ops.matmul, ops.max_pool, ops.avg_pool, ops.add, ops.sub, ops.mul, ops.minimum, ops.maximum,
    ops.where, ops.mean, ops.sum, ops.amax, ops.amin, ops.fake_quantize,
)  # fmt: skip
_ROWS_THAT_REPAY_CONVERSION = 8
# Quantized steps are written out. A longer sequence stays a loop, whose own products are float.
_MOST_UNROLLED_STEPS = 64


def _keeps_whole(node: Node) -> bool:
    return has_integer_kernel(node) if node.op is ops.conv else integer.has_integer_form(node)


def _stays_float(node: Node) -> bool:
    """Where 8 bits are too few or nnlib has no integer kernel, the FPU is better and faster."""
    if node.op in (ops.conv, ops.linear):
        return not node.inputs[1].is_constant
    if node.op in (ops.lstm, ops.gru, ops.rnn):
        return node.output.type.max_shape[0] > _MOST_UNROLLED_STEPS
    if node.op is not ops.matmul and (node.origin.op in _RECURRENT or integer.needs_16_bits(node)):
        return True
    is_table = Trait.ELEMENTWISE in node.op.traits and integer.has_integer_form(node)
    return not (is_table or Trait.MOVEMENT in node.op.traits or node.op in _CHEAP_IN_INTEGERS)


def _is_recurrent_layer(node: Node) -> bool:
    """Its error builds up over the steps, and between floats 16 bits cost no more cycles."""
    return node.op is ops.linear and node.origin.op in _RECURRENT


def _is_worthwhile(node: Node) -> bool:
    """A product that reads each element often enough to pay for quantizing it."""
    sides = node.output.type.max_shape[-2:]
    return node.op is ops.matmul and min(sides) >= _ROWS_THAT_REPAY_CONVERSION


def _scheme(name: str, activations: torch.dtype) -> Scheme:
    common = Scheme(
        name,
        activations,
        weights=[_WEIGHTS[activations]],
        has_integer_forms=True,
        has_tables=True,
        keeps_whole=_keeps_whole,
    )
    without_floats = replace(
        common,
        is_integer_only=True,
        decompositions=integer.PREPARATIONS,
        is_wide=integer.needs_16_bits,
    )
    return replace(
        common,
        stays_float=_stays_float,
        is_wide=_is_recurrent_layer,
        is_worthwhile=_is_worthwhile,
        with_integer_io=without_floats,
    )


SCHEMES = [
    _scheme("int8", torch.int8),
    _scheme("uint8", torch.uint8),
    _scheme("int16x8", torch.int16),
]
