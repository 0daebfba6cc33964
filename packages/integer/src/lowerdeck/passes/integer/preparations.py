"""Rewrites that remove divisions and infinities from a float graph, ahead of calibration."""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, attend, rewrite, uniform

_MASKED_SCORE = -1e30


@rewrite(ops.div)
def divide_by_constant(b: Builder, node: Node) -> Replacement:
    """Rewrite a division by a constant as a product with its reciprocal."""
    x, divisor = node.inputs
    if divisor.data is None or x.dtype != torch.float32 or not divisor.data.all():
        return None
    return b.mul(x, b.constant(1 / divisor.data))


@rewrite(ops.attention)
def attention_with_finite_masks(b: Builder, node: Node) -> Replacement:
    """Rewrite attention as two matrix products around a softmax, with a mask that is finite."""
    return attend(b, node, _finite_mask) if node.output.dtype == torch.float32 else None


def _finite_mask(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Return the mask as a bias for the scores, and 1 for each query that sees a key, else 0."""
    last = [mask.rank - 1]
    if mask.dtype == torch.bool:
        bias = b.where(mask, b.tensor(0, dtype), b.tensor(_MASKED_SCORE, dtype))
        return bias, b.cast(b.amax(mask, axes=last), dtype)
    sees_a_key = b.cast(b.less(-torch.inf, b.amax(mask, axes=last)), dtype)
    return mask if mask.data is None else b.constant(mask.data.clamp(min=_MASKED_SCORE)), sees_a_key


@rewrite(ops.equal, ops.not_equal)
def minus_infinity_by_order(b: Builder, node: Node) -> Replacement:
    """Rewrite `x == -inf` as `x <= -inf`, since minus infinity is quantized only roughly."""
    for x, limit in (node.inputs, node.inputs[::-1]):
        if uniform(limit) == -torch.inf:
            return b.less_equal(x, limit) if node.op is ops.equal else b.less(limit, x)
    return None
