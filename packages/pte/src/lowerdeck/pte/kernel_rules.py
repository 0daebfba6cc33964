"""Support rules of the runtime's own kernels. A node that passes them loads and runs."""

import torch

from lowerdeck.backend import SupportRule, rank_at_most, support_rule
from lowerdeck.ir import Node, dtype_name
from lowerdeck.pte import schema

_MOST_AXES = 16


@support_rule
def storable_types(node: Node) -> str | None:
    """Elements are booleans, real floats, or integers that a `.pte` can hold."""
    for value in (*node.inputs, *node.outputs):
        if value.dtype not in schema.SCALAR_TYPES:
            return f"one tensor is {dtype_name(value.dtype)}"
    return None


@support_rule
def not_quantized(node: Node) -> str | None:
    """No tensor is quantized: the stock runtime has no kernels for that."""
    quantized = (value.type for value in (*node.inputs, *node.outputs) if value.quant)
    return next((f"one is {type}" for type in quantized), None)


@support_rule
def floating_point(node: Node) -> str | None:
    """The data is floating-point."""
    dtype = node.inputs[0].dtype
    return None if dtype.is_floating_point else f"it is {dtype_name(dtype)}"


@support_rule
def not_boolean(node: Node) -> str | None:
    """The data is not boolean."""
    return "it is boolean" if node.inputs[0].dtype == torch.bool else None


@support_rule
def not_half(node: Node) -> str | None:
    """The data is not a 16-bit float."""
    dtype = node.inputs[0].dtype
    return f"it is {dtype_name(dtype)}" if dtype in (torch.float16, torch.bfloat16) else None


@support_rule
def one_scale(node: Node) -> str | None:
    """Quantized data has one scale for the whole tensor."""
    quant = node.inputs[0].quant
    return f"it has {quant}" if quant and not quant.is_per_tensor else None


GENERAL: list[SupportRule] = [
    storable_types,
    not_quantized,
    rank_at_most(_MOST_AXES),
]
