"""What the integer rewrites ask of quantization. A target puts these in its schemes."""

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.decompositions.attention import attend
from lowerdeck.passes.decompositions.convolution import conv_by_matmul
from lowerdeck.passes.rewriting import Replacement, rewrite

_SUMS = (ops.sum, ops.mean)
_NORMS = (ops.layer_norm, ops.rms_norm)
_WHOLE = (*_NORMS, *_SUMS, ops.softmax, ops.log_softmax, ops.cumsum, ops.argmin, ops.prelu)
_RESIDUAL = (ops.add, ops.concat)
_RECURRENT = ("lstm", "lstm_cell", "gru", "gru_cell")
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
    """Whether 8 bits are too few for a node's result.

    That is so for masked scores and squares, whose range is wide, for residual sums that a norm
    magnifies, and for what a recurrent layer accumulates.
    """
    if node.origin.op in _RECURRENT and _is_accumulated(node):
        return True
    if node.op in _RESIDUAL and _is_residual(node):
        return True
    if node.op in _SUMS:
        source = node.inputs[0].producer
        return bool(source and _is_square(source))
    if _is_square(node):
        return all(user.op in _SUMS for user in node.output.users)
    return _leads_to_masked_softmax(node)


def _is_accumulated(node: Node) -> bool:
    """A gated term of the next state, or an LSTM's cell, which is the sum of two."""
    if node.op is ops.add:
        return all(x.made_by(ops.mul) for x in node.inputs)
    return node.op in (ops.mul, ops.sub) and all(
        user.op in (ops.add, ops.mul) for user in node.output.users
    )


def _is_residual(node: Node) -> bool:
    """Whether only norms and further sums read it, with a norm at most one sum away."""
    users = node.output.users
    readers = [*users, *(n for user in users if user.op is ops.add for n in user.output.users)]
    return all(user.op in (*_NORMS, ops.add) for user in users) and any(
        reader.op in _NORMS for reader in readers
    )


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


def _finite_mask(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    last = [mask.rank - 1]
    if mask.dtype == torch.bool:
        bias = b.where(mask, b.tensor(0, dtype), b.tensor(_HIDDEN, dtype))
        return bias, b.cast(b.amax(mask, axes=last), dtype)
    sees_a_key = b.cast(b.less(-torch.inf, b.amax(mask, axes=last)), dtype)
    return mask if mask.data is None else b.constant(mask.data.clamp(min=_HIDDEN)), sees_a_key


@rewrite(ops.equal, ops.not_equal)
def minus_infinity_by_order(b: Builder, node: Node) -> Replacement:
    """Nothing is less than minus infinity, and once quantized, it is not one exact number."""
    for x, limit in (node.inputs, node.inputs[::-1]):
        if uniform(limit) == -torch.inf:
            return b.less_equal(x, limit) if node.op is ops.equal else b.less(limit, x)
    return None


PREPARATIONS = [
    conv_by_matmul,
    divide_by_constant,
    attention_with_finite_masks,
    minus_infinity_by_order,
]
"""Applied before calibration."""
