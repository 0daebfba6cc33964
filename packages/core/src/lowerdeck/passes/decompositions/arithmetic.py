"""Decompositions of norms, activations, powers and dense layers into simpler arithmetic."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.decompositions.powers import integer_power
from lowerdeck.passes.ranges import value_range
from lowerdeck.passes.rewriting import Replacement, rewrite

_LARGEST_UNROLLED_EXPONENT = 16


@rewrite(
    ops.linear,
    ops.matmul,
    ops.conv,
    ops.conv_transpose,
    ops.attention,
    ops.layer_norm,
    ops.rms_norm,
    ops.log_softmax,
    ops.lstm,
    ops.gru,
    ops.rnn,
    ops.avg_pool,
    ops.remainder,
    ops.floor_div,
)
def narrow_floats_in_float32(b: Builder, node: Node) -> Replacement:
    """Compute a float16 or bfloat16 operator in float32 between two casts, as PyTorch does."""
    dtype = node.output.dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return None
    operands = [b.cast(x, torch.float32) if x.dtype == dtype else x for x in node.inputs]
    return [b.cast(result, dtype) for result in b.emit(node.op, operands, **vars(node.attrs))]


def _divide_by_rms(b: Builder, x: Value, eps: float) -> Value:
    return b.mul(x, b.rsqrt(b.add(b.mean(b.mul(x, x), axes=[x.rank - 1]), eps)))


@rewrite(ops.layer_norm)
def layer_norm_by_means(b: Builder, node: Node) -> Replacement:
    """Decompose a layer norm into two means and elementwise arithmetic."""
    x, weight, bias = node.inputs
    centered = b.sub(x, b.mean(x, axes=[x.rank - 1]))
    return b.add(b.mul(_divide_by_rms(b, centered, node.attrs.eps), weight), bias)


@rewrite(ops.rms_norm)
def rms_norm_by_mean(b: Builder, node: Node) -> Replacement:
    """Decompose an RMS norm into a mean and elementwise arithmetic."""
    x, weight = node.inputs
    return b.mul(_divide_by_rms(b, x, node.attrs.eps), weight)


@rewrite(ops.log_softmax)
def log_softmax_by_sum(b: Builder, node: Node) -> Replacement:
    """Compute `log_softmax` as y - log(sum(exp(y))), where y is x - max(x)."""
    (x,) = node.inputs
    shifted = b.sub(x, b.amax(x, axes=[x.rank - 1]))
    return b.sub(shifted, b.log(b.sum(b.exp(shifted), axes=[x.rank - 1])))


@rewrite(ops.gelu)
def approximate_gelu_by_sigmoid(b: Builder, node: Node) -> Replacement:
    """Compute the tanh approximation of GELU as x times the sigmoid of a cubic in x."""
    if node.attrs.approximate != "tanh":
        return None
    (x,), slope = node.inputs, 2 * math.sqrt(2 / math.pi)
    return b.mul(x, b.sigmoid(b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * slope), slope))))


@rewrite(ops.hardswish)
def hardswish_by_clamp(b: Builder, node: Node) -> Replacement:
    """Compute `hardswish` as x * clamp(x / 6 + 0.5, 0, 1)."""
    (x,) = node.inputs
    return b.mul(x, b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0.0, 1.0))


@rewrite(ops.prelu)
def prelu_by_clamps(b: Builder, node: Node) -> Replacement:
    """Compute `prelu` as max(x, 0) + slopes * min(x, 0)."""
    x, slopes = node.inputs
    return b.add(b.clamp(x, low=0.0), b.mul(b.clamp(x, high=0.0), slopes))


@rewrite(ops.remainder)
def remainder_by_division(b: Builder, node: Node) -> Replacement:
    """Compute a remainder as x - floor(x / d) * d, where that product is exact."""
    x, divisor = node.inputs
    if x.dtype.is_floating_point and not has_exact_multiples(divisor):
        return None
    return b.sub(x, b.mul(b.floor_div(x, divisor), divisor))


def has_exact_multiples(divisor: Value) -> bool:
    """Return whether a divisor is a constant float32 power of two that is at least 1.

    Multiplying a whole number by such a divisor never rounds.
    """
    number = uniform(divisor)
    if divisor.dtype != torch.float32 or number is None or not 1 <= number < math.inf:
        return False
    return math.frexp(number)[0] == 0.5


@rewrite(ops.pow)
def pow_by_products(b: Builder, node: Node) -> Replacement:
    """Compute a power by a root or by products, if its exponent is ±0.5 or a small integer."""
    x, exponent = node.inputs[0], uniform(node.inputs[1])
    if (
        exponent is None
        or not x.dtype.is_floating_point
        or abs(exponent) > _LARGEST_UNROLLED_EXPONENT
    ):
        return None
    if abs(exponent) == 0.5:
        result = b.sqrt(x) if exponent > 0 else b.rsqrt(x)
    elif exponent == 0:
        result = b.tensor(1, x.dtype)
    elif exponent == int(exponent):
        result = integer_power(b, x, abs(int(exponent)))
        result = result if exponent > 0 else b.div(1.0, result)
    else:
        return None
    return b.broadcast(result, node.output.shape)


@rewrite(ops.pow)
def pow_by_exp(b: Builder, node: Node) -> Replacement:
    """Compute a power as exp(log(x) * y), if x is a constant above 1 or y a constant fraction."""
    x, exponent = node.inputs
    base, power = uniform(x), uniform(exponent)
    is_defined = (base is not None and 1 < base < math.inf) or (power is not None and power % 1 > 0)
    return b.exp(b.mul(b.log(x), exponent)) if is_defined and x.dtype.is_floating_point else None


@rewrite(ops.pow)
def integer_pow_by_squaring(b: Builder, node: Node) -> Replacement:
    """Compute an integer power by repeated squaring, or by a lookup for a constant even base."""
    (x, exponent), result = node.inputs, node.output
    if result.type.real.dtype.is_floating_point or result.dtype == torch.bool:
        return None
    base, power = uniform(x), uniform(exponent)
    least, most = map(int, value_range(exponent))
    if base is not None and base % 2 == 0 and power is None:
        # An even base gives zero if the exponent is negative, or at least the type's bit width.
        width = 8 * result.dtype.itemsize
        powers = torch.tensor(base, dtype=result.dtype) ** torch.arange(width + 1)
        table = b.constant(torch.cat([powers[-1:], powers]).to(result.dtype))
        indices = b.add(b.clamp(b.cast(exponent, torch.int64), -1, width), 1)
        return b.broadcast(b.take(table, indices, axis=0), result.shape)
    total, square, rest = b.tensor(1, result.dtype), x, exponent
    for _ in range(max(most, 1).bit_length()):
        half = b.floor_div(rest, 2)
        is_odd = b.not_equal(rest, b.mul(half, 2))
        if uniform(is_odd) != 0:
            product = square if uniform(total) == 1 else b.mul(total, square)
            total = product if uniform(is_odd) else b.where(is_odd, product, total)
        square, rest = b.mul(square, square), half
    if least < 0:
        total = b.where(b.logical_and(b.less(exponent, 0), b.not_equal(b.abs(x), 1)), 0, total)
    return b.broadcast(total, result.shape)


@rewrite(ops.amin)
def amin_by_amax(b: Builder, node: Node) -> Replacement:
    """Compute the minimum of floats as -amax(-x)."""
    (x,) = node.inputs
    return b.neg(b.amax(b.neg(x), axes=node.attrs.axes)) if x.dtype.is_floating_point else None


@rewrite(ops.argmin)
def argmin_by_argmax(b: Builder, node: Node) -> Replacement:
    """Compute the `argmin` of floats as argmax(-x)."""
    (x,) = node.inputs
    return b.argmax(b.neg(x), axes=node.attrs.axes) if x.dtype.is_floating_point else None


@rewrite(ops.linear, ops.conv, ops.conv_transpose)
def add_bias_separately(b: Builder, node: Node) -> Replacement:
    """Add a bias that is computed at run time in a separate step, after the layer."""
    x, weight, bias = node.inputs
    if bias.is_constant or not isinstance(weight.shape[0], int):
        return None
    return b.add(b.like(node, x, weight, b.zero_bias(weight)), bias)


@rewrite(ops.linear)
def linear_by_matmul(b: Builder, node: Node) -> Replacement:
    """Decompose `linear` into a matrix product and the addition of its bias."""
    x, weight, bias = node.inputs
    if weight.quant:
        return None
    product = b.reshape(b.matmul(x, weight, transpose_b=True), node.output.shape)
    return product if uniform(bias) == 0 else b.add(product, bias)
