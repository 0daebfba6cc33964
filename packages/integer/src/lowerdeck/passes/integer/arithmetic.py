"""Quantized arithmetic, comparisons and sums, in int32."""

import math
import operator

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement
from lowerdeck.passes.integer import layers
from lowerdeck.passes.integer.fixed import ROOM, Fixed, quant_of, quantized_rewrite
from lowerdeck.passes.integer.functions import quotient

_OPERATORS = {ops.add: operator.add, ops.sub: operator.sub, ops.mul: operator.mul}
_INDEX_FRACTION_BITS = 12


@quantized_rewrite(*_OPERATORS)
def arithmetic_in_int32(b: Builder, node: Node) -> Replacement:
    """Add, subtract or multiply by rescaling the operands to int32, and the result back."""
    operands = list(node.inputs)
    if node.op is not ops.mul:
        # Beyond this magnitude a constant saturates the result, whatever it is added to.
        reach = sum(x.quant.scale * 2**x.quant.width for x in (*operands, node.output) if x.quant)
        operands = [x if x.quant else b.clamp(x, -reach, reach) for x in operands]
    result: Fixed = _OPERATORS[node.op](*(Fixed.of(b, x) for x in operands))
    return result.to(quant_of(node.output))


@quantized_rewrite(ops.maximum, ops.minimum)
def extreme_in_int32(b: Builder, node: Node) -> Replacement:
    """Compute a minimum or maximum in int32, after rescaling both operands to one scale."""
    left, right = Fixed.of(b, node.inputs[0]).aligned(Fixed.of(b, node.inputs[1]))
    chosen = b.apply(node.op, left.value, right.value)
    return Fixed(b, chosen, left.scale, max(left.bound, right.bound)).to(quant_of(node.output))


@quantized_rewrite(ops.equal, ops.not_equal, ops.less, ops.less_equal)
def compare_in_int32(b: Builder, node: Node) -> Replacement:
    """Compare in int32 on one scale. A constant is rounded to the scale of the other operand."""
    left, right = node.inputs
    if not left.is_constant and not right.is_constant:
        return b.apply(node.op, *(x.value for x in Fixed.of(b, left).aligned(Fixed.of(b, right))))
    variable = Fixed.of(b, right if left.is_constant else left).in_int32()

    def steps(x: Value) -> Value:
        if x.real_data is None:
            return variable.value
        exact = (x.real_data.double() / variable.scale).clamp(-ROOM, ROOM)
        # A threshold between two steps is rounded so that both compare as they did before.
        if node.op in (ops.less, ops.less_equal):
            rounds_up = (node.op is ops.less) == (x is right)
            exact = (exact - 1e-3).ceil() if rounds_up else (exact + 1e-3).floor()
        # Nothing equals NaN, exceeds it or is less than it.
        never = ROOM if x is left else -ROOM
        return b.constant(exact.round().nan_to_num(never), torch.int32)

    return b.apply(node.op, steps(left), steps(right))


@quantized_rewrite(ops.div)
def divide_by_reciprocal(b: Builder, node: Node) -> Replacement:
    """Divide by multiplying with the reciprocal. A divisor that rounds to 0 counts as one step."""
    x, divisor = (Fixed.of(b, each).in_int32() for each in node.inputs)
    sign, size = _sign_and_size(divisor)
    return quotient(x.with_value(b.mul(x.value, sign)), size).to(quant_of(node.output))


@quantized_rewrite(ops.floor_div, ops.remainder)
def floored_division_in_int32(b: Builder, node: Node) -> Replacement:
    """Compute `//` or `%` in int32 on one scale. A divisor that rounds to 0 counts as one step."""
    x, divisor = (Fixed.of(b, each).in_int32() for each in node.inputs)
    sign, size = _sign_and_size(divisor)
    x, divisor = x.aligned(size)
    # A divisor on a far finer scale than the dividend may round to 0 once more.
    result = b.apply(node.op, x.value, b.mul(b.clamp(divisor.value, low=1), sign))
    if node.op is ops.remainder:
        return divisor.with_value(result).to(quant_of(node.output))
    return Fixed(b, result, 1.0, x.bound).to(quant_of(node.output))


def _sign_and_size(divisor: Fixed) -> tuple[Value, Fixed]:
    """Split an int32 divisor into 1 or -1, and a magnitude of at least one step."""
    b = divisor.b
    sign = b.add(b.mul(b.clamp(divisor.value, -1, 0), 2), 1)
    return sign, divisor.with_value(b.clamp(b.abs(divisor.value), low=1))


@quantized_rewrite(ops.prelu)
def prelu_by_halves(b: Builder, node: Node) -> Replacement:
    """Compute `prelu` as max(x, 0) + slopes * min(x, 0) in int32, and round once."""
    x, slopes = (Fixed.of(b, each).in_int32() for each in node.inputs)
    above, below = x.with_value(b.clamp(x.value, low=0)), x.with_value(b.clamp(x.value, high=0))
    return (above + below * slopes).to(quant_of(node.output))


@quantized_rewrite(ops.cast)
def cast_by_rescale(b: Builder, node: Node) -> Replacement:
    """Cast to or from a quantized tensor, treating integers and booleans as having a scale of 1."""
    (x,), result = node.inputs, node.output
    if result.quant:
        if x.dtype == torch.int32 or x.dtype == torch.int64:
            return Fixed(b, b.cast(x, torch.int32), 1.0, 2**31).to(result.quant)
        return Fixed(b, b.cast(x, torch.int16), 1.0, 2**15).to(result.quant)
    fixed = Fixed.of(b, x)
    if result.dtype == torch.bool:
        return b.not_equal(fixed.in_int32().value, 0)
    bits = min(
        max(math.floor(math.log2(ROOM / (fixed.bound * fixed.scale))), 0), _INDEX_FRACTION_BITS
    )
    fine = fixed.at(2.0**-bits).value
    above, below = (b.floor_div(b.clamp(side, low=0), 1 << bits) for side in (fine, b.neg(fine)))
    return b.cast(b.sub(above, below), result.dtype)


@quantized_rewrite(ops.sum, ops.mean)
def sum_in_int32(b: Builder, node: Node) -> Replacement:
    """Compute a sum or mean exactly, and round once. An image is convolved with ones."""
    x, axes = Fixed.of(b, node.inputs[0]), node.attrs.axes
    sizes = tuple(node.inputs[0].type.max_shape[axis] for axis in axes)
    is_image = (node.output.rank, axes) == (4, (1, 2))
    total = (is_image and layers.window_sums(x, sizes, stride=(1, 1))) or x.sum(axes)
    return total.times(1 / math.prod(sizes) if node.op is ops.mean else 1).to(quant_of(node.output))


@quantized_rewrite(ops.cumsum)
def cumsum_in_int32(b: Builder, node: Node) -> Replacement:
    """Compute running sums exactly in int32, and round once."""
    count = node.output.type.max_shape[node.attrs.axis]
    x = Fixed.of(b, node.inputs[0]).with_room_for(count)
    sums = b.cumsum(x.value, axis=node.attrs.axis)
    return Fixed(b, sums, x.scale, x.bound * count).to(quant_of(node.output))
