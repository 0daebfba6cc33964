"""Lowerings of roots and logarithms, which XNNPACK's nodes approximate on part of the range."""

import math

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, Precision, ops
from lowerdeck.passes import is_rounded, largest_magnitude, must_be_exact, value_range
from lowerdeck_xnnpack.emitter import GraphEmitter
from lowerdeck_xnnpack.lowerings.chaining import GraphTensor
from lowerdeck_xnnpack.lowerings.subnormals import no_subnormal_constant

_TINY = torch.finfo(torch.float32).tiny
_LARGEST_RADICAND = 2.0**125
"""On x86, the node's roots of numbers from 2^126 up are 50% too large."""
_LARGEST_LOG_INPUT = 2.0**127
"""Not far above this input, the `log` node overflows internally."""


@support_rule
def not_rounded(node: Node) -> str | None:
    """The result is not rounded, compared or cast to an integer, where its last bit matters."""
    # The rewrites that use a logarithm make up for its error themselves.
    is_exempt = node.op is ops.log and Precision.INTERMEDIATE in node.precision
    return "here it is" if not is_exempt and is_rounded(node.output) else None


@lowering(ops.sqrt, rules=[not_rounded, no_subnormal_constant])
def sqrt(out: GraphEmitter, node: Node) -> None:
    """Lower `sqrt` with one Newton step, which corrects the roots of squares and of infinity."""
    x = GraphTensor.of(out, node.inputs[0])
    guess = x.clamp(high=_LARGEST_RADICAND).unary("square_root")
    if largest_magnitude(node.inputs[0]) > _LARGEST_RADICAND:
        excess = x.binary("multiply", 1 / _LARGEST_RADICAND).clamp(1.0, 8.0)
        guess = guess.binary("multiply", excess.unary("square_root"))
    twice = guess.binary("add", x.binary("divide", guess.clamp(low=_TINY)))
    twice.finish("multiply", x.number(0.5), node.output)


@lowering(ops.log, rules=[not_rounded, no_subnormal_constant])
def log(out: GraphEmitter, node: Node) -> None:
    """Lower `log`. The node gives finite results for infinity and NaN, so a term restores them."""
    x = GraphTensor.of(out, node.inputs[0])
    if largest_magnitude(node.inputs[0]) <= _LARGEST_LOG_INPUT:
        x.unary("log").finish("add", x.only_nan(), node.output)
        return
    # `halvings` is 1 for the largest numbers, which are halved, and 0 for other positive ones. It
    # takes two products, since 2^-127 is subnormal.
    halvings = x.binary("multiply", 2.0**-64).binary("multiply", 2.0**-63).unary("floor")
    reduced = x.binary("divide", halvings.binary("add", 1.0).clamp(1.0, 2.0))
    reduced.unary("log").finish("add", halvings.binary("multiply", math.log(2)), node.output)


def _is_in_norm(node: Node) -> bool:
    return Precision.NORMALIZATION in node.precision


@support_rule
def above_zero(node: Node) -> str | None:
    """The input is provably above zero, as after adding an epsilon.

    On x86, the node gives NaN for zero.
    """
    return None if value_range(node.inputs[0])[0] >= 16 * _TINY else "it may be zero"


@support_rule
def may_be_inexact(node: Node) -> str | None:
    """The result is neither rounded nor returned, so its last bit does not matter."""
    return "here it is" if not _is_in_norm(node) and must_be_exact(node.output) else None


@lowering(ops.rsqrt, rules=[above_zero, may_be_inexact])
def rsqrt(out: GraphEmitter, node: Node) -> None:
    x = GraphTensor.of(out, node.inputs[0])
    # PyTorch's sum of squares overflows before a norm's variance gets too large for the node.
    if _is_in_norm(node) or largest_magnitude(node.inputs[0]) <= _LARGEST_RADICAND:
        out.node("reciprocal_square_root", input=x.id, output=out.id(node.output))
    else:
        fourfold = x.binary("multiply", 1 / 16).unary("reciprocal_square_root")
        fourfold.finish("multiply", x.number(0.25), node.output)
