"""Functions that XNNPACK lacks, built from its vector nodes, which beat a scalar kernel."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite, rewrite_call

# A minimax fit of atanh(erf(x)) / x in x * x, highest power first. erf is then within 2e-7.
_ERF_NUMERATOR = (0.00067871089, 0.0278693656, 0.251514653, 2 / math.sqrt(math.pi))
_ERF_DENOMINATOR = (0.012862781, 0.13182209, 1.0)
_ERF_IS_ONE = 4.2


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = b.tensor(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        result = b.add(b.mul(x, result), coefficient)
    return result


@rewrite(ops.rsqrt)
def rsqrt_by_division(b: Builder, node: Node) -> Replacement:
    """Compute `rsqrt(x)` as `1 / sqrt(x)`, which is also correct at zero."""
    return b.div(1.0, b.sqrt(node.inputs[0]))


@rewrite(ops.erf)
def erf_by_tanh(b: Builder, node: Node) -> Replacement:
    """Approximate `erf` as the tanh of a rational function."""
    if node.output.dtype != torch.float32:
        return None
    x = b.clamp(node.inputs[0], -_ERF_IS_ONE, _ERF_IS_ONE)
    numerator, denominator = (
        _polynomial(b, b.mul(x, x), p) for p in (_ERF_NUMERATOR, _ERF_DENOMINATOR)
    )
    return b.tanh(b.div(b.mul(x, numerator), denominator))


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
        return b.mul(u, _polynomial(b, u, (1 / 3, -0.5, 1.0)))

    capped = b.clamp(x, high=1.0)
    from_below = b.neg(from_above(b.neg(b.div(capped, b.add(capped, 1.0)))))
    return b.minimum(from_above(x), b.maximum(from_below, b.log(b.add(x, 1.0))))
