"""Support rules that several builtin operators share."""

import torch

from lowerdeck.backend import SupportRule, rank_at_most, support_rule
from lowerdeck.ir import Node, Value, ops
from lowerdeck.passes import fits

RANK_FITS = rank_at_most(5)
_INT32 = torch.iinfo(torch.int32)


@support_rule
def constants_fit_int32(node: Node) -> str | None:
    """Int64 constants fit in int32."""
    if any(map(is_beyond_int32, node.inputs)):
        return "one does not"
    if node.op in (ops.clamp, ops.pad) and node.output.dtype == torch.int64:
        attrs = node.attrs
        low, high = (attrs.low, attrs.high) if node.op is ops.clamp else [attrs.value] * 2
        if (low or 0) > _INT32.max or (high or 0) < _INT32.min:
            return "one does not"
    return None


def is_beyond_int32(value: Value) -> bool:
    """Return whether a value is an int64 constant that int32 cannot hold."""
    is_plain_int64 = value.dtype == torch.int64 and not value.quant
    return is_plain_int64 and value.is_constant and not fits(value, torch.int32)


@support_rule
def few_axes_broadcast(node: Node) -> str | None:
    """Operands that broadcast have at most 4 axes."""
    broadcasts = any(x.shape != node.output.shape for x in node.inputs)
    return f"they have {node.output.rank}" if broadcasts and node.output.rank > 4 else None


def gain_below(limit: int) -> SupportRule:
    """Return a rule that bounds the factor by which a kernel rescales a quantized operand."""

    def check(node: Node) -> str | None:
        if not (result := node.output.quant):
            return None
        # A step of 8 bits counts as 256 steps of 16 bits, to which the operand would be widened.
        spans = (x.quant.scale * 2**x.quant.width for x in node.inputs if x.quant)
        gain = max(spans, default=0) / (result.scale * 2**result.width)
        return None if gain < limit else f"it is {gain:.3g} times as wide"

    return SupportRule(f"A quantized operand's range is under {limit} times the result's.", check)
