"""The pass that rounds a sum divided by its count as a true division would.

TOSA has no division of floats, and 41 times the reciprocal of 41 is just below 1.
"""

import math

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Pass, Replacement, apply_rewrites, rewrite, uniform

_SPLITTER = 2.0**12 + 1


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    """Veltkamp's split into two terms of 12 bits each, whose products float32 holds exactly."""
    scaled = b.mul(x, _SPLITTER)
    high = b.sub(scaled, b.sub(scaled, x))
    return high, b.sub(x, high)


def _is_total(value: Value) -> bool:
    """Whether a value is a sum, or a convolution that kept its divisor, as a box filter does."""
    while moved := value.made_by(ops.reshape, ops.transpose):
        value = moved.inputs[0]
    return value.made_by(ops.sum, ops.conv) is not None


@rewrite(ops.div)
def _refine_quotient(b: Builder, node: Node) -> Replacement:
    """Add to the product with the reciprocal its exact remainder, divided likewise."""
    total, count = node.inputs
    is_power_of_two = math.frexp(uniform(count) or 0)[0] == 0.5
    is_mean = _is_total(total) or "avg_pool" in node.origin.op
    if total.dtype != torch.float32 or is_power_of_two or not is_mean:
        return None
    reciprocal = b.div(1.0, count)
    quotient, remainder = b.mul(total, reciprocal), total
    count_parts = [part for part in _halves(b, count) if uniform(part) != 0]
    for quotient_part in _halves(b, quotient):
        for count_part in count_parts:
            remainder = b.sub(remainder, b.mul(quotient_part, count_part))
    correction = b.mul(remainder, reciprocal)
    # Near infinity the split overflows, and the first quotient stands.
    return b.where(b.less(b.abs(correction), math.inf), b.add(quotient, correction), quotient)


def _refine_quotients(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [_refine_quotient])


EXACT_MEANS = Pass("exact-means", _refine_quotients)
"""Precedes the pass `check-support`."""
