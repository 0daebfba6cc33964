"""The quantization schemes that XNNPACK takes."""

import torch

from lowerdeck.backend import Scheme
from lowerdeck.ir import Node, Quantization, ops
from lowerdeck.passes import uniform

_INT8 = Quantization(torch.int8, axis=0)
_INT4_BLOCKS = Quantization(torch.int8, axis=0, block=32, bits=4)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _is_reduction(node: Node) -> bool:
    """A sum or mean that is written as a layer. Inside a norm, it must be precise."""
    return node.op is ops.linear and node.origin.is_part and bool(uniform(node.inputs[1]))


def _needs_precision(node: Node) -> bool:
    """A recurrence would compound the rounding of its gates from step to step."""
    return _is_reduction(node) or node.origin.op in _RECURRENT


SCHEMES = [
    Scheme("int8", torch.int8, stays_float=_needs_precision),
    Scheme("dynamic-int8", is_dynamic=True, stays_float=_is_reduction),
    Scheme(
        "dynamic-int4", is_dynamic=True, weights=[_INT4_BLOCKS, _INT8], stays_float=_is_reduction
    ),
    Scheme("fp16", weights=[Quantization(torch.float16)], stays_float=_is_reduction),
]
