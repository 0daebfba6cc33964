"""XNNPACK's quantization schemes. The rules in `lowerings/quantized.py` say what is quantized."""

import torch

from lowerdeck.backend import Policy, Scheme
from lowerdeck.ir import Node, Precision, Quantization
from lowerdeck_xnnpack.accumulators import long_linear_in_parts

_INT8 = Quantization(torch.int8, axis=0)
_INT4_BLOCKS = Quantization(torch.int8, axis=0, block=32, bits=4)


def _recurrent_layers_in_float(node: Node) -> torch.dtype | None:
    """Recurrent layers stay float, since each step would add to the rounding error of the last."""
    return torch.float32 if Precision.SEQUENCE in node.precision else None


_DYNAMIC = Policy(preparations=[long_linear_in_parts])
_STATIC = Policy(preparations=[long_linear_in_parts], result_type=_recurrent_layers_in_float)

SCHEMES = [
    Scheme("int8", torch.int8, policy=_STATIC),
    Scheme("dynamic-int8", is_dynamic=True, policy=_DYNAMIC),
    Scheme("dynamic-int4", is_dynamic=True, weights=[_INT4_BLOCKS, _INT8], policy=_DYNAMIC),
    Scheme("fp16", weights=[Quantization(torch.float16)]),
]
