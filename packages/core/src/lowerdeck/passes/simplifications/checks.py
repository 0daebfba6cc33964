"""Removes checks that are proved to hold, and choices that make no difference."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.rewriting import Replacement, rewrite


@rewrite(ops.check)
def proved_check(b: Builder, node: Node) -> Replacement:
    """A condition that is true throughout does not fold if its shape is dynamic or large."""
    return b.constant(True) if uniform(node.inputs[0]) else None


@rewrite(ops.where)
def choice_between_equals(b: Builder, node: Node) -> Replacement:
    """A proved check inside a branch is such a choice: true whether or not the branch is taken."""
    _, chosen, other = node.inputs
    are_true = node.output.dtype == torch.bool and uniform(chosen) and uniform(other)
    return b.broadcast(chosen, node.output.shape) if chosen is other or are_true else None
