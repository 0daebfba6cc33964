"""Recognizes masked attention, both as one operator and as the products that spell it out.

A model spells it out if it does something to its scores that the operator cannot, such as capping
them with a `tanh`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes import mask_as_bias, unrepeated_heads


@dataclass(frozen=True)
class MaskedAttention:
    """The operands of attention, each of the shape [*batch, heads, positions, depth]."""

    query: Value
    keys: Value
    values: Value
    mask: Value
    scale: float | None = None
    """The operator's factor on the scores. It is None where attention is spelled out."""
    score_steps: Sequence[Node] = ()
    """The elementwise operators on the scores before the mask, whose other operands are numbers."""

    @property
    def is_operator(self) -> bool:
        """Whether this is the operator, which gives zeros for a query that sees no key."""
        return self.scale is not None

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.query.type.max_shape[-3] // self.keys.type.max_shape[-3]

    def scaled_query(self, b: Builder) -> Value:
        return self.query if self.scale is None else b.mul(self.query, self.scale)

    def finish_scores(self, b: Builder, scores: Value) -> Value:
        """Apply `score_steps` to scores of any shape, in any graph."""
        for step in self.score_steps:
            operands = [
                scores if x.data is None else b.constant(x.data.reshape([1] * scores.rank))
                for x in step.inputs
            ]
            scores = b.like(step, *operands)
        return scores

    def bias(self, b: Builder) -> tuple[Value, Value | None]:
        """Return the addend for the scores, and any factor for each query's result."""
        if self.is_operator:
            return mask_as_bias(b, self.mask, self.query.dtype)
        return self.mask, None


def find_masked_attention(b: Builder, node: Node) -> MaskedAttention | None:
    """Return the masked attention whose result a node computes, if it computes one."""
    if node.op is ops.attention:
        if len(node.inputs) < 4 or node.attrs.causal:
            return None
        query, keys, values, mask = node.inputs
        return MaskedAttention(query, keys, values, mask, node.attrs.scale)
    weights, values = node.inputs
    softmax = _sole_step(weights)
    if node.attrs.transpose_b or not softmax or softmax.op is not ops.softmax or weights.rank < 3:
        return None
    masking = _sole_step(softmax.inputs[0])
    if not masking or masking.op is not ops.add:
        return None
    for scores, mask in (masking.inputs, masking.inputs[::-1]):
        steps: list[Node] = []
        while (step := _sole_step(scores)) and (operand := _only_tensor_operand(step)):
            steps.insert(0, step)
            scores = operand
        if step and step.op is ops.matmul and step.attrs.transpose_b:
            query, keys = step.inputs
            if scores.shape != weights.shape or query.shape[:-1] != node.output.shape[:-1]:
                return None
            keys, values = (unrepeated_heads(b, x) or x for x in (keys, values))
            return MaskedAttention(query, keys, values, mask, score_steps=steps)
    return None


def _sole_step(value: Value) -> Node | None:
    """Return the node that computes a value, unless several nodes need that value."""
    return value.producer if len(set(value.users)) == 1 else None


def _only_tensor_operand(node: Node) -> Value | None:
    """Return the computed operand of an elementwise node whose other operands are numbers."""
    tensors = [x for x in node.inputs if x.data is None or x.data.numel() != 1]
    is_plain = Trait.ELEMENTWISE in node.op.traits and len(tensors) == 1
    return tensors[0] if is_plain and not tensors[0].is_constant else None
