"""XNNPACK's quantization schemes. The rules in `lowerings/quantized.py` say what is quantized."""

import math

import torch

from lowerdeck.backend import Policy, Scheme
from lowerdeck.ir import Node, Precision, Quantization, ops
from lowerdeck_xnnpack.accumulators import long_linear_in_parts

_INT8 = Quantization(torch.int8, axis=0)
_INT4_BLOCKS = Quantization(torch.int8, axis=0, block=32, bits=4)
_FEWEST_POINTWISE_WEIGHTS, _MANY_PIXELS = 2048, 256


def _recurrent_layers_in_float(node: Node) -> torch.dtype | None:
    """Recurrent layers stay float, since each step would add to the rounding error of the last."""
    return torch.float32 if Precision.SEQUENCE in node.precision else None


def _narrow_pointwise_layers_in_float(node: Node) -> torch.dtype | None:
    """Pointwise convolutions with under 2,048 weights stay float if they have over 256 pixels,
    since quantizing each pixel would take longer than its products do in float.
    """
    if node.op is not ops.conv:
        return None
    filters, pixels = node.inputs[1].type.max_shape, math.prod(node.output.type.max_shape[:-1])
    is_pointwise = {*filters[1:-1], *node.attrs.stride} == {1}
    is_narrow = math.prod(filters) < _FEWEST_POINTWISE_WEIGHTS and pixels > _MANY_PIXELS
    return torch.float32 if is_pointwise and is_narrow else None


_DYNAMIC = Policy(
    preparations=[long_linear_in_parts], result_type=_narrow_pointwise_layers_in_float
)
_STATIC = Policy(preparations=[long_linear_in_parts], result_type=_recurrent_layers_in_float)

SCHEMES = [
    Scheme("int8", torch.int8, policy=_STATIC),
    Scheme("dynamic-int8", is_dynamic=True, policy=_DYNAMIC),
    Scheme("dynamic-int4", is_dynamic=True, weights=[_INT4_BLOCKS, _INT8], policy=_DYNAMIC),
    Scheme("fp16", weights=[Quantization(torch.float16)]),
]
