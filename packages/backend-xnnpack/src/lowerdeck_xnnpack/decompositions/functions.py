"""Functions that XNNPACK lacks, built from its vector nodes, which beat a scalar kernel."""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, polynomial, rewrite, rewrite_call


@rewrite(ops.rsqrt)
def rsqrt_by_division(b: Builder, node: Node) -> Replacement:
    """Compute `rsqrt(x)` as `1 / sqrt(x)`, which is also correct at zero."""
    return b.div(1.0, b.sqrt(node.inputs[0]))


@rewrite_call("expm1", any_shapes=True)
def expm1_by_tanh(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute `expm1(x)` as `tanh(x / 2) * (exp(x) + 1)`, which loses no digits near zero."""
    if x.dtype != torch.float32:
        return None
    return b.mul(b.tanh(b.mul(x, 0.5)), b.add(b.exp(x), 1.0))


@rewrite_call("log1p", any_shapes=True)
def log1p_by_bounds(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute `log1p(x)` as `log(1 + x)`, clamped between two series that are tight near zero,
    where `1 + x` loses digits.
    """
    if x.dtype != torch.float32:
        return None

    def from_above(u: Value) -> Value:
        return b.mul(u, polynomial(b, u, (1 / 3, -0.5, 1.0)))

    capped = b.clamp(x, high=1.0)
    from_below = b.neg(from_above(b.neg(b.div(capped, b.add(capped, 1.0)))))
    return b.minimum(from_above(x), b.maximum(from_below, b.log(b.add(x, 1.0))))
