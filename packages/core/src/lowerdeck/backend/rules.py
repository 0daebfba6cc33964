"""Support rules that many targets have."""

import torch

from lowerdeck.backend.support import SupportRule, support_rule
from lowerdeck.ir import Node, dtype_name


class DataRule(SupportRule):
    """A rule on types, which a backend that reuses another's lowering may replace by its own."""


def data_is(*allowed: torch.dtype) -> SupportRule:
    """The rule on the type of the first operand."""
    *others, last = map(dtype_name, allowed)

    def check(node: Node) -> str | None:
        dtype = node.inputs[0].dtype
        return None if dtype in allowed else f"it is {dtype_name(dtype)}"

    listed = f"{', '.join(others)} or {last}" if others else last
    return DataRule(f"The data is {listed}.", check)


@support_rule
def shapes_are_static(node: Node) -> str | None:
    """Shapes are static."""
    for value in (*node.inputs, *node.outputs):
        if not value.type.is_static:
            return f"one is {value.type.with_ranges()}; compile without `dynamic_shapes`"
    return None
