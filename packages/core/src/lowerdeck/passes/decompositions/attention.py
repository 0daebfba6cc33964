"""Decompositions of attention into two matrix products around a softmax.

A query whose keys are all masked must give zeros, where a plain softmax gives NaN. Such rows are
found from the mask, never from the scores: their scores are kept finite, and their results are
multiplied by zero. Layers that share a mask share that work once duplicates are merged.
"""

from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Dim, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite


@only_in_float
@rewrite(ops.attention)
def causal_attention_by_where(b: Builder, node: Node) -> Replacement:
    """Decompose causal float attention with a `where` that overwrites the scores of later keys, so
    that even infinite or NaN scores are masked.
    """
    return attend(b, node, mask_as_bias, overwrites=True) if node.attrs.causal else None


@rewrite(ops.attention)
def attention_by_matmuls(b: Builder, node: Node) -> Replacement:
    """Decompose attention into two matrix products around a softmax. Query heads that share a key
    head are stacked as the rows of one product.
    """
    return attend(b, node, mask_as_bias)


def attend(
    b: Builder,
    node: Node,
    prepare: Callable[[Builder, Value, torch.dtype], tuple[Value, Value]],
    overwrites: bool = False,
) -> Value:
    """Compute an `attention` node as two matrix products around a softmax.

    `prepare` turns the mask into a bias for the scores and a factor for each query's result, as
    `mask_as_bias` does. With `overwrites`, a causal mask replaces the masked scores instead of
    adding a bias to them.
    """
    query, key, value, *mask = node.inputs
    heads, rows = query.shape[-3:-1]

    def product(left: Value, right: Value, transpose_b: bool) -> Value:
        groups = right.shape[-3]
        if groups == heads:
            return b.matmul(left, right, transpose_b)
        stacked = b.reshape(
            left, (*left.shape[:-3], groups, heads // groups * rows, left.shape[-1])
        )
        result = b.matmul(stacked, right, transpose_b)
        return b.reshape(result, (*result.shape[:-3], heads, rows, result.shape[-1]))

    scores = product(b.mul(query, node.attrs.scale), key, transpose_b=True)
    sees_a_key = None
    if node.attrs.causal and overwrites:
        row, column = (b.iota(size=size) for size in (rows, key.shape[-2]))
        scores = b.where(b.less(b.unsqueeze(row, 1), column), -torch.inf, scores)
    elif node.attrs.causal:
        scores = b.add(scores, _causal_bias(b, rows, key.shape[-2], query.dtype))
    if mask:
        bias, sees_a_key = prepare(b, mask[0], query.dtype)
        scores = b.add(scores, bias)
    result = product(b.softmax(scores), value, transpose_b=False)
    return b.mul(result, sees_a_key) if sees_a_key else result


def mask_as_bias(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Convert an attention mask to a bias for the scores and a factor for each query's result.

    The factor is 0 for a query whose keys are all masked, and 1 for any other.
    """
    return (_boolean_mask if mask.dtype == torch.bool else _additive_mask)(b, mask, dtype)


def _masking_offset(dtype: torch.dtype) -> float:
    """Return the amount to subtract from a score to keep it finite but make its weight zero."""
    return torch.finfo(dtype).max / 4


def _causal_bias(b: Builder, rows: Dim, columns: Dim, dtype: torch.dtype) -> Value:
    exact = torch.promote_types(dtype, torch.float32)
    row, column = (b.cast(b.iota(size=size), exact) for size in (rows, columns))
    is_later = b.clamp(b.sub(b.unsqueeze(row, 1), column), -1.0, 0.0)
    return b.mul(b.cast(is_later, dtype), _masking_offset(dtype))


def _boolean_mask(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    visible = b.cast(mask, dtype)
    count = b.sum(visible, axes=[mask.rank - 1])
    return b.mul(b.sub(visible, 1.0), _masking_offset(dtype)), b.clamp(count, high=1.0)


def _additive_mask(b: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Convert a float mask, in which only minus infinity masks a key completely."""
    # The least finite number minus a row's maximum is positive only if that is minus infinity.
    peak = b.amax(mask, axes=[mask.rank - 1])
    is_all_masked = b.clamp(b.sub(torch.finfo(dtype).min, peak), 0.0, 1.0)
    # This is 0 for a fully masked row, and minus infinity, which changes nothing, for any other.
    floor = b.div(b.sub(is_all_masked, 1.0), b.abs(is_all_masked))
    return b.maximum(mask, floor), b.sub(1.0, is_all_masked)
