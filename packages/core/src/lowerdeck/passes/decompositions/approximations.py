"""Polynomials, and the rational approximation of the error function."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.rewriting import Replacement, rewrite

# A minimax fit of atanh(erf(x)) / x in x * x, highest power first. erf is then within 2e-7.
_ERF_NUMERATOR = (0.00067871089, 0.0278693656, 0.251514653, 2 / math.sqrt(math.pi))
_ERF_DENOMINATOR = (0.012862781, 0.13182209, 1.0)
_ERF_IS_ONE = 4.2


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The highest power's coefficient comes first."""
    result = b.tensor(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        result = b.add(b.mul(x, result), coefficient)
    return result


@rewrite(ops.erf)
def erf_by_tanh(b: Builder, node: Node) -> Replacement:
    """Approximate `erf` as the tanh of a rational function."""
    if node.output.dtype != torch.float32:
        return None
    x = b.clamp(node.inputs[0], -_ERF_IS_ONE, _ERF_IS_ONE)
    numerator, denominator = (
        polynomial(b, b.mul(x, x), p) for p in (_ERF_NUMERATOR, _ERF_DENOMINATOR)
    )
    return b.tanh(b.div(b.mul(x, numerator), denominator))
