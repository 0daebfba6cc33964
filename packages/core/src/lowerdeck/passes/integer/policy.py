"""What the integer rewrites ask of quantization. A target puts these in its schemes."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.decompositions.attention import attend
from lowerdeck.passes.rewriting import Replacement, rewrite

_SUMS = (ops.sum, ops.mean)
_WHOLE = (
    *(ops.layer_norm, ops.rms_norm, ops.softmax, ops.log_softmax),
    *(*_SUMS, ops.cumsum, ops.argmin, ops.prelu),
)
_MASKING = (ops.add, ops.where)
_MOST_STEPS_TO_SOFTMAX = 6
_HIDDEN = -1e30


def has_integer_form(node: Node) -> bool:
    """Whether a float node is best quantized whole, since each piece would round once more."""
    if any(x.dtype != torch.float32 for x in node.inputs):
        return node.op is ops.cast and node.output.dtype == torch.float32 and _is_integer(node)
    if node.op in _WHOLE:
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


def needs_16_bits(node: Node) -> bool:
    """Masked scores and squares span too wide a range for 8 bits."""
    if node.op in _SUMS:
        source = node.inputs[0].producer
        return bool(source and _is_square(source))
    if _is_square(node):
        return all(user.op in _SUMS for user in node.output.users)
    return _leads_to_masked_softmax(node)


def _leads_to_masked_softmax(node: Node) -> bool:
    is_masked = node.op in _MASKING
    for _ in range(_MOST_STEPS_TO_SOFTMAX):
        user = node.output.only_user
        if not user or user.op not in (*_MASKING, ops.mul, ops.reshape, ops.broadcast):
            return is_masked and user is not None and user.op is ops.softmax
        node, is_masked = user, is_masked or user.op in _MASKING
    return False


def _is_square(node: Node) -> bool:
    return node.op is ops.mul and node.inputs[0] is node.inputs[1]


@rewrite(ops.div)
def divide_by_constant(b: Builder, node: Node) -> Replacement:
    """A product with the reciprocal."""
    x, divisor = node.inputs
    if divisor.data is None or x.dtype != torch.float32 or not divisor.data.all():
        return None
    return b.mul(x, b.constant(1 / divisor.data))


@rewrite(ops.attention)
def attention_with_finite_masks(b: Builder, node: Node) -> Replacement:
    """Two matrix products around a softmax, with no arithmetic on infinities."""
    return attend(b, node, _finite_mask) if node.output.dtype == torch.float32 else None


def _finite_mask(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value | None]:
    last = [mask.rank - 1]
    if mask.dtype == torch.bool:
        visible = b.cast(mask, dtype)
        return b.mul(b.sub(1.0, visible), _HIDDEN), b.amax(visible, axes=last)
    if mask.data is not None:
        sees_a_key = b.less(-torch.inf, b.amax(mask, axes=last))
        return b.constant(mask.data.clamp(min=_HIDDEN)), b.cast(sees_a_key, dtype)
    # Once quantized, minus infinity is one more very low number.
    return mask, None


PREPARATIONS = [divide_by_constant, attention_with_finite_masks]
"""Applied before calibration."""
