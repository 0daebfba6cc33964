"""Quantized softmax and norms, which keep about 15 bits inside and round their result once."""

import math
from dataclasses import replace

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, uniform
from lowerdeck.passes.integer.fixed import ROOM, Fixed, quant_of, quantized_rewrite
from lowerdeck.passes.integer.functions import (
    ONE,
    SPACING,
    exponential,
    logarithm,
    over_root,
    quotient,
)


@quantized_rewrite(ops.softmax, ops.log_softmax)
def softmax_in_fixed_point(b: Builder, node: Node) -> Replacement:
    """Compute `softmax` or `log_softmax` from a table of exp(x - max(x)), and its sum."""
    x, last = Fixed.of(b, node.inputs[0]), (node.output.rank - 1,)
    shifted = x - x.with_value(b.amax(x.value, axes=last))
    shifted = replace(shifted, bound=2 ** quant_of(node.inputs[0]).width - 1)
    powers = exponential(shifted)
    total = powers.sum(last)
    if node.op is ops.log_softmax:
        offset = logarithm(total)
        if x.value.dtype == torch.int8:
            # The table reads 16 bits anyway, and this spares an NPU a tensor of int32.
            largest = math.log(node.output.type.max_shape[-1] + 1)
            shifted = shifted.at(shifted.scale / SPACING, torch.int16)
            offset = offset.at(largest / ONE, torch.int16)
        return (shifted - offset).to(quant_of(node.output))
    result = quant_of(node.output)
    # The maximum itself adds 1 to the sum.
    least = int(1 / total.scale) - 1
    return quotient(powers, total, least, result.scale if result.width <= 8 else None).to(result)


@quantized_rewrite(ops.layer_norm, ops.rms_norm)
def norm_in_fixed_point(b: Builder, node: Node) -> Replacement:
    """Compute a layer norm or RMS norm from a sum of squares in int32, and a table for its root."""
    source, weight, *bias = node.inputs
    x, last, count = Fixed.of(b, source), (source.rank - 1,), source.type.max_shape[-1]
    # 8-bit data gets 7 fraction bits, so that subtracting the mean rounds less.
    fine = x.at(x.scale / 2 ** max(math.floor(math.log2(ONE / x.bound)), 0))
    if node.op is ops.layer_norm:
        fine = fine - x.sum(last).times(1 / count).at(fine.scale)
    result = _over_root_mean_square(fine, count, node.attrs.eps)
    if uniform(weight) != 1:
        result = result.product(Fixed.of(b, weight), ROOM)
    if bias and uniform(bias[0]) != 0:
        result += Fixed.of(b, bias[0])
    return result.to(quant_of(node.output))


def _over_root_mean_square(x: Fixed, count: int, eps: float) -> Fixed:
    b, largest = x.b, (x.bound * x.scale) ** 2
    # The squares and the epsilon together must fit in int32.
    squares = x.product(x, (2**31 / count - 2) * largest / (largest + eps))
    total = squares.sum((x.value.rank - 1,))
    total = total.with_value(b.add(total.value, max(round(eps * count / total.scale), 1)))
    result = over_root(x, total.times(1 / count))
    # No element exceeds the root of the sum of squares. The margin allows for rounded squares.
    return replace(result, bound=min(result.bound, 1.3 * math.sqrt(count) / result.scale + 1))
