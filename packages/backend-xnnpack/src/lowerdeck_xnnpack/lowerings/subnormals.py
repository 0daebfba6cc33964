"""The rule that leaves operators with subnormal constants to kernels: XNNPACK reads those as 0."""

import torch

from lowerdeck.backend import support_rule
from lowerdeck.ir import Node, ops

_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.div, ops.clamp)
_LEAST_NORMAL = torch.finfo(torch.float32).tiny


def _subnormal_constant(node: Node) -> float | None:
    """Return a subnormal limit or scalar operand of the node, such as an epsilon, if any."""
    limits = (node.attrs.low, node.attrs.high) if node.op is ops.clamp else ()
    singles = (x.data for x in node.inputs if x.data is not None and x.data.numel() == 1)
    numbers = (*limits, *(data.item() for data in singles if data.is_floating_point()))
    return next((number for number in numbers if number and abs(number) < _LEAST_NORMAL), None)


@support_rule
def no_subnormal_constant(node: Node) -> str | None:
    """Neither the operator nor the arithmetic that feeds it has a subnormal constant."""
    earlier = (made for x in node.inputs if (made := x.made_by(*_ARITHMETIC)))
    number = next(filter(None, map(_subnormal_constant, (node, *earlier))), None)
    return f"one is {number:.3g}" if number and not node.output.quant else None
