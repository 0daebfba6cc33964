"""Keeps the sums of a layer with 8-bit weights within XNNPACK's 32-bit accumulators."""

import functools

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite

_LARGEST_INPUT = 255
"""The greatest distance of an 8-bit input from its zero point."""
_LARGEST_WEIGHT = 128
_SAFE_TERMS = 1 << 15
"""So many of the largest products fill half the accumulator. A bias may take the other half."""


def may_overflow(weight: Value) -> bool:
    """Return whether some input can overflow a layer's sums, once its weights have 8 bits."""
    data = weight.data
    if data is None or not data.numel() or data[0].numel() <= _SAFE_TERMS:
        return False
    return any(_largest_sum(row) > _SAFE_TERMS * _LARGEST_WEIGHT * _LARGEST_INPUT for row in data)


def _largest_sum(row: torch.Tensor) -> int:
    if row.is_floating_point():
        # No scale that the quantizer chooses gives larger integers than these.
        steps = (row / row.abs().max()).nan_to_num() * (_LARGEST_WEIGHT + 1)
        row = (steps.abs().ceil() * steps.sign()).long()
    return _LARGEST_INPUT * max(int(row.clamp(min=0).sum()), -int(row.clamp(max=0).sum()))


@rewrite(ops.linear)
def long_linear_in_parts(b: Builder, node: Node) -> Replacement:
    """Split a linear layer whose 32-bit sums could overflow into a sum of shorter layers."""
    x, weight, bias = node.inputs
    if weight.data is None or not may_overflow(weight):
        return None
    parts = [
        b.linear(
            b.narrow(x, x.rank - 1, index * _SAFE_TERMS, columns.shape[1]),
            Value.constant(columns, weight.name),
            None if index else bias,
        )
        for index, columns in enumerate(weight.data.split(_SAFE_TERMS, dim=1))
    ]
    return functools.reduce(b.add, parts)
