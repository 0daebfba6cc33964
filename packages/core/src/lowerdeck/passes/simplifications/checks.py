"""Removes checks that are proved to hold."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.check)
def proved_check(b: Builder, node: Node) -> Replacement:
    """Remove a check whose condition is all true. Constant folding misses large or dynamic ones."""
    return b.constant(True) if uniform(node.inputs[0]) else None


@rewrite(ops.equal)
def integer_equals_itself(b: Builder, node: Node) -> Replacement:
    """Replace x == x by true for integers, as when two selections turn out to have one size."""
    left, right = node.inputs
    if left is not right or left.dtype.is_floating_point:
        return None
    return b.full(left.shape, True, torch.bool)


@rewrite(ops.where)
def where_between_equals(b: Builder, node: Node) -> Replacement:
    """Remove a `where` whose two sides are equal.

    A proved check inside a branch becomes such a `where`: it holds whether or not the branch is
    taken.
    """
    _, chosen, other = node.inputs
    are_true = node.output.dtype == torch.bool and uniform(chosen) and uniform(other)
    return b.broadcast(chosen, node.output.shape) if chosen is other or are_true else None
