"""Elementwise operators. Operands have one rank and one element type; sizes of 1 broadcast."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir import dims
from lowerdeck.ir.dims import Dim, Shape
from lowerdeck.ir.op import Op, Trait, define, require
from lowerdeck.ir.types import TensorType


def broadcast_shapes(*shapes: Shape) -> Shape:
    require(len({len(shape) for shape in shapes}) == 1, "the operands differ in rank")
    result: list[Dim] = []
    for sizes in zip(*shapes, strict=True):
        size = next((size for size in sizes if size != 1), 1)
        fits = all(other == 1 or dims.may_equal(other, size) for other in sizes)
        require(fits, "the shapes do not broadcast")
        result.append(size)
    return tuple(result)


def _same_type(*operands: TensorType, **attrs: Any) -> TensorType:
    if len(operands) == 1:
        return operands[0]
    require(len({operand.dtype for operand in operands}) == 1, "the operands differ in type")
    return operands[0].with_shape(broadcast_shapes(*(operand.shape for operand in operands)))


def _bool_type(*operands: TensorType) -> TensorType:
    return TensorType(torch.bool, _same_type(*operands).shape)


def _where_type(condition: TensorType, chosen: TensorType, other: TensorType) -> TensorType:
    require(condition.dtype == torch.bool, "the condition is not boolean")
    result = _same_type(chosen, other)
    return result.with_shape(broadcast_shapes(condition.shape, result.shape))


def _cast_type(x: TensorType, *, dtype: torch.dtype) -> TensorType:
    return TensorType(dtype, x.shape)


def _op(
    name: str,
    summary: str,
    reference: Callable[..., torch.Tensor],
    infer: Callable[..., TensorType] = _same_type,
) -> Op:
    return define(name, summary, infer, reference, Trait.ELEMENTWISE)


abs = _op("abs", "Absolute value.", torch.abs)
neg = _op("neg", "Negation.", torch.neg)
sqrt = _op("sqrt", "Square root.", torch.sqrt)
rsqrt = _op("rsqrt", "Reciprocal of the square root.", torch.rsqrt)
exp = _op("exp", "Exponential.", torch.exp)
log = _op("log", "Natural logarithm.", torch.log)
sin = _op("sin", "Sine.", torch.sin)
cos = _op("cos", "Cosine.", torch.cos)
tanh = _op("tanh", "Hyperbolic tangent.", torch.tanh)
sigmoid = _op("sigmoid", "Logistic function.", torch.sigmoid)
erf = _op("erf", "Error function.", torch.erf)
floor = _op("floor", "Round down.", torch.floor)
ceil = _op("ceil", "Round up.", torch.ceil)
round = _op("round", "Round to the nearest integer, ties to even.", torch.round)
hardswish = _op("hardswish", "x * clamp(x + 3, 0, 6) / 6.", lambda x: F.hardswish(x))
gelu = _op(
    "gelu",
    "GELU, exact or approximated by tanh.",
    lambda x, approximate="none": F.gelu(x, approximate=approximate),
)
elu = _op("elu", "Exponential linear unit.", lambda x, alpha=1.0: F.elu(x, alpha))
leaky_relu = _op("leaky_relu", "Leaky ReLU.", lambda x, slope: F.leaky_relu(x, slope))
clamp = _op(
    "clamp",
    "Limit to a range whose limits may be None; also ReLU and hardtanh.",
    lambda x, low, high: torch.clamp(x, low, high),
)
cast = _op("cast", "Convert to another element type.", lambda x, dtype: x.to(dtype), _cast_type)

add = _op("add", "Sum of two tensors.", torch.add)
sub = _op("sub", "Difference of two tensors.", torch.sub)
mul = _op("mul", "Product of two tensors.", torch.mul)
div = _op("div", "Quotient of two floating-point tensors.", torch.div)
floor_div = _op("floor_div", "Quotient, rounded down.", torch.floor_divide)
remainder = _op("remainder", "Remainder, with the sign of the divisor.", torch.remainder)
pow = _op("pow", "Power.", torch.pow)
minimum = _op("minimum", "The lesser of two tensors.", torch.minimum)
maximum = _op("maximum", "The greater of two tensors.", torch.maximum)
prelu = _op(
    "prelu",
    "Leaky ReLU with a tensor of slopes.",
    lambda x, slope: torch.where(x > 0, x, x * slope),
)

equal = _op("equal", "Comparison: equal.", torch.eq, _bool_type)
not_equal = _op("not_equal", "Comparison: not equal.", torch.ne, _bool_type)
less = _op("less", "Comparison: less than.", torch.lt, _bool_type)
less_equal = _op("less_equal", "Comparison: at most.", torch.le, _bool_type)
logical_not = _op("logical_not", "Boolean not.", torch.logical_not)
logical_and = _op("logical_and", "Boolean and.", torch.logical_and)
logical_or = _op("logical_or", "Boolean or.", torch.logical_or)
where = _op("where", "Choose between two tensors by a condition.", torch.where, _where_type)
