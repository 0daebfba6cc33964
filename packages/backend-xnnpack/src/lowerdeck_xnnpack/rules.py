"""Support rules that several of XNNPACK's operators share."""

import torch

from lowerdeck.backend import rank_at_most, support_rule
from lowerdeck.ir import Node, dtype_name
from lowerdeck_xnnpack import schema


def _unsupported_type(node: Node, *allowed: torch.dtype) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.type.dtype not in allowed:
            return f"one is {dtype_name(value.dtype)}"
    return None


@support_rule
def float32(node: Node) -> str | None:
    """Tensors are float32."""
    return _unsupported_type(node, torch.float32)


@support_rule
def float32_or_int32(node: Node) -> str | None:
    """Tensors are float32 or int32."""
    return _unsupported_type(node, torch.float32, torch.int32)


@support_rule
def sizes_are_usable(node: Node) -> str | None:
    """No tensor is always empty."""
    for value in (*node.inputs, *node.outputs):
        if 0 in value.type.shape:
            return f"one is {value.type}"
    return None


GENERAL = [float32, rank_at_most(schema.MAX_RANK), sizes_are_usable]
