"""Support rules that several operators share."""

import torch

from lowerdeck.backend import data_is, shapes_are_static, sizes_fit_int32, support_rule
from lowerdeck.ir import Node, dtype_name
from lowerdeck_hifi.calls import TYPE_CODES

QUANTIZED = (torch.int8, torch.uint8, torch.int16)
INTEGERS = (*QUANTIZED, torch.int32, torch.int64)

LARGEST_BYTES = 2**31 - 1
"""nnlib counts in 32-bit ints."""

floats = data_is(torch.float32)
booleans = data_is(torch.bool)
integers = data_is(*INTEGERS)
numbers = data_is(torch.float32, *INTEGERS)
floats_or_quantized = data_is(torch.float32, *QUANTIZED)


@support_rule
def types_exist(node: Node) -> str | None:
    """Tensors are float32, boolean or integers."""
    odd = next((x.dtype for x in (*node.inputs, *node.outputs) if x.dtype not in TYPE_CODES), None)
    way_out = "convert the model and its inputs with `.float()`"
    return f"one is {dtype_name(odd)}; {way_out}" if odd else None


GENERAL = [types_exist, shapes_are_static, sizes_fit_int32]
