"""Support rules that several of the portable kernels share."""

import torch

from lowerdeck.backend import data_is, support_rule
from lowerdeck.ir import Node

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)

floats = data_is(torch.float32)
booleans = data_is(torch.bool)
integers = data_is(*_INTEGERS)
numbers = data_is(torch.float32, *_INTEGERS)


@support_rule
def not_quantized(node: Node) -> str | None:
    """No tensor is quantized."""
    return next((f"one is {x.type}" for x in (*node.inputs, *node.outputs) if x.quant), None)


NOTE = "Our own C."
"""The note on a portable kernel in a target's operator page."""
