"""What the integer rewrites ask of quantization. A target puts these in its schemes."""

import torch

from lowerdeck.ir import Builder, Node, Trait, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.integer.arithmetic import COMPARISONS
from lowerdeck.passes.rewriting import Replacement, rewrite

_NORMS = (ops.layer_norm, ops.rms_norm)
_WHOLE = (*_NORMS, ops.softmax, ops.log_softmax, ops.mean, ops.sum, ops.cumsum, ops.argmin)


def has_integer_form(node: Node) -> bool:
    """Whether a float node is best quantized whole, since each piece would round once more."""
    if any(x.dtype != torch.float32 for x in node.inputs):
        return node.op is ops.cast and node.output.dtype == torch.float32 and _is_integer(node)
    if node.op in (*_WHOLE, ops.prelu):
        return True
    variables = {x for x in node.inputs if uniform(x) is None}
    return (
        Trait.ELEMENTWISE in node.op.traits
        and node.output.dtype == torch.float32
        and [(x.shape, x.is_constant) for x in variables] == [(node.output.shape, False)]
    )


def _is_integer(node: Node) -> bool:
    dtype = node.inputs[0].dtype
    return not dtype.is_floating_point and not dtype.is_complex


def takes_real_constants(node: Node) -> bool:
    """Whether a node's constants are better left for its rewrite to round."""
    return node.op in (*_NORMS, *COMPARISONS, ops.prelu, ops.mul)


def needs_16_bits(node: Node) -> bool:
    """Masked scores and squares span too wide a range for 8 bits."""
    if node.op in (ops.sum, ops.mean):
        source = node.inputs[0].producer
        return bool(source and _is_square(source))
    users = {user.op for user in node.output.users}
    if _is_square(node):
        return users <= {ops.sum, ops.mean}
    return node.op is ops.add and users == {ops.softmax}


def _is_square(node: Node) -> bool:
    return node.op is ops.mul and node.inputs[0] is node.inputs[1]


@rewrite(ops.div)
def divide_by_constant(b: Builder, node: Node) -> Replacement:
    """A product with the reciprocal."""
    x, divisor = node.inputs
    if divisor.data is None or x.dtype != torch.float32 or not divisor.data.all():
        return None
    return b.mul(x, b.constant(1 / divisor.data))


PREPARATIONS = [divide_by_constant]
"""Applied before calibration."""
