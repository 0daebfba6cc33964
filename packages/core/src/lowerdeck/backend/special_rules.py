"""The support rule of a kernel that treats infinity and NaN unlike PyTorch."""

from lowerdeck.backend.support import support_rule
from lowerdeck.ir import Node
from lowerdeck.passes import may_receive_infinity


@support_rule
def shielded_input(node: Node) -> str | None:
    """The input is provably finite, or comes from layers, which turn infinity into NaN."""
    return "it may hold infinity or NaN" if may_receive_infinity(node.inputs[0]) else None
