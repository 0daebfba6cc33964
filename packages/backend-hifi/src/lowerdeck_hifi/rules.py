"""Support rules that several operators share."""

import torch

from lowerdeck.backend import data_is, shapes_are_static, support_rule
from lowerdeck.ir import Node, Value, dtype_name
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


def _values(node: Node) -> tuple[Value, ...]:
    return (*node.inputs, *node.outputs)


@support_rule
def types_exist(node: Node) -> str | None:
    """Tensors are float32, boolean or integers."""
    odd = next((x.dtype for x in _values(node) if x.dtype not in TYPE_CODES), None)
    way_out = "convert the model and its inputs with `.float()`"
    return f"one is {dtype_name(odd)}; {way_out}" if odd else None


@support_rule
def sizes_fit(node: Node) -> str | None:
    """Tensors are not empty, and take under 2 GB."""
    sized = (x for x in _values(node) if x.type.is_static)
    return next(
        (f"one is {x.type}" for x in sized if not 0 < x.type.max_bytes <= LARGEST_BYTES), None
    )


GENERAL = [types_exist, shapes_are_static, sizes_fit]
