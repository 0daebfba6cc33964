"""Rewrites of operators on booleans and integers into ones that have a kernel."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, rewrite

_ON_BOOLEANS = {ops.add: ops.logical_or, ops.mul: ops.logical_and}


@rewrite(*_ON_BOOLEANS)
def arithmetic_as_logic(b: Builder, node: Node) -> Replacement:
    """Rewrite an `add` of booleans as `logical_or`, and a `mul` as `logical_and`."""
    return b.apply(_ON_BOOLEANS[node.op], *node.inputs) if node.output.dtype == torch.bool else None


@rewrite(ops.neg, ops.abs)
def sign_by_subtraction(b: Builder, node: Node) -> Replacement:
    """Rewrite an integer `neg` as 0 - x, and an integer `abs` as the `maximum` of x and 0 - x."""
    (x,) = node.inputs
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return None
    if node.op is ops.neg:
        return b.sub(0, x)
    return b.maximum(x, b.sub(0, x)) if x.dtype.is_signed else x


@rewrite(ops.cast)
def boolean_by_comparison(b: Builder, node: Node) -> Replacement:
    """Rewrite a `cast` to boolean as x != 0."""
    return b.not_equal(node.inputs[0], 0) if node.output.dtype == torch.bool else None
