"""Splits attention by heads, where the scores of all heads together would take too much memory."""

import math
from collections.abc import Callable

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, Rewrite, rewrite


def split_attention_heads(
    most_scores: int, is_wanted: Callable[[Node, int], bool] = lambda node, scores: True
) -> Rewrite:
    """Return a rewrite that splits attention with more than `most_scores` scores by key head.

    Each key head runs with its own query heads, one after another, so that the scores of only one
    are in memory at a time. `is_wanted` may decline, given the node and its number of scores.
    """

    @rewrite(ops.attention)
    def split_heads(b: Builder, node: Node) -> Replacement:
        query, key, value, *_ = node.inputs
        axis, count = query.rank - 3, key.type.max_shape[-3]
        scores = math.prod(node.output.type.max_shape[:-1]) * key.type.max_shape[-2]
        if scores <= most_scores or not all(isinstance(x.shape[axis], int) for x in node.inputs):
            return None
        if count == 1 or value.shape[axis] != count or not is_wanted(node, scores):
            return None

        def share(x: Value, group: int) -> Value:
            heads = x.type.max_shape[axis] // count
            return b.narrow(x, axis, group * heads, heads) if heads else x

        parts = (b.like(node, *(share(x, group) for x in node.inputs)) for group in range(count))
        return b.concat(*parts, axis=axis)

    return split_heads
