"""The rewrite of reductions that have nothing to reduce, for targets that refuse them."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.sum, ops.mean, ops.amax, ops.amin, ops.argmax, ops.argmin)
def reduce_single_elements(b: Builder, node: Node) -> Replacement:
    """Replace a reduction over axes of size 1 by its input, or `argmax` and `argmin` by zeros."""
    (x,) = node.inputs
    if x.shape != node.output.shape:
        return None
    return b.full(x.shape, 0, torch.int64) if node.op in (ops.argmax, ops.argmin) else x
