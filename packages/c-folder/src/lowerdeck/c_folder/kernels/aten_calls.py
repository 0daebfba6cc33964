"""Rewrites of PyTorch operators that the IR lacks into ones that the portable kernels run."""

import functools
import math

import torch

from lowerdeck.c_folder.kernels import operators
from lowerdeck.ir import Builder, Node, Value
from lowerdeck.passes import Replacement, must_be_exact, rewrite_call, scatter_into_vector

_LOGARITHMS = ("log2", "log10")
_OTHER_FUNCTIONS = [name for name in operators.FUNCTIONS if name not in (*_LOGARITHMS, "trunc_div")]


def _operator_name(node: Node) -> str:
    return str(node.attrs.overload.overloadpacket.__name__)


def _in_result_type(b: Builder, node: Node, *operands: Value | float) -> list[Value]:
    dtype = node.output.dtype
    return [b.cast(b.tensor(x, dtype), dtype) for x in operands]


@rewrite_call(*_OTHER_FUNCTIONS, any_scalars=True)
def function_in_c(b: Builder, node: Node, *operands: Value | float) -> Replacement:
    """Compute an inverse trigonometric or hyperbolic function, `tan`, `expm1`, `log1p`, `fmod` or a
    bitwise operator as a `c_function`.
    """
    name = _operator_name(node)
    return b.apply(operators.c_function, *_in_result_type(b, node, *operands), name=name)


@rewrite_call("bitwise_not")
def bitwise_not_by_xor(b: Builder, node: Node, x: Value) -> Replacement:
    """Rewrite `bitwise_not` as a `bitwise_xor` with all bits set, which is a `c_function`."""
    return b.apply(operators.c_function, *_in_result_type(b, node, x, -1), name="bitwise_xor")


@rewrite_call("div.Tensor_mode", "div.Scalar_mode", any_scalars=True)
def truncating_division(
    b: Builder, node: Node, x: Value, divisor: Value | float, rounding_mode: str | None
) -> Replacement:
    """Compute a truncating `div` of integers as a `c_function`, and one of floats as the `ceil` or
    `floor` of the quotient, by its sign.
    """
    if rounding_mode != "trunc":
        return None
    operands = _in_result_type(b, node, x, divisor)
    if not node.output.dtype.is_floating_point:
        return b.apply(operators.c_function, *operands, name="trunc_div")
    quotient = b.div(*operands)
    return b.where(b.less(quotient, 0), b.ceil(quotient), b.floor(quotient))


@rewrite_call(*_LOGARITHMS)
def exact_logarithm_in_c(b: Builder, node: Node, x: Value) -> Replacement:
    """Compute a `log2` or `log10` that is rounded or returned as a `c_function`, since a scaled
    natural logarithm can miss a whole number.
    """
    if not must_be_exact(node.output):
        return None
    return b.apply(operators.c_function, x, name=_operator_name(node))


@rewrite_call("prod")
def product_by_reduction(b: Builder, node: Node, x: Value, axis: object, *_: object) -> Replacement:
    """Rewrite `prod` as a `reduce_product` along its axis, or along the flattened input."""
    x = b.cast(x, node.output.dtype)
    # The overload that multiplies all elements has its `dtype` in the place of the axis.
    x, along = (x, axis % x.rank) if isinstance(axis, int) and x.rank else (b.flatten(x), 0)
    return b.reshape(b.apply(operators.reduce_product, x, axes=[along]), node.output.shape)


@rewrite_call("topk")
def top_by_positions(
    b: Builder, node: Node, x: Value, count: int, axis: int, largest: bool, is_sorted: bool
) -> Replacement:
    """Rewrite `topk` or `sort` as `sorted_positions`, and a lookup of the values there."""
    if not x.rank:
        return None
    axis, last = axis % x.rank, x.rank - 1
    x = b.swap_axes(x, axis, last)
    positions = b.apply(operators.sorted_positions, x, count=count, descending=largest)
    *rows, length = x.type.max_shape
    starts = b.constant(torch.arange(math.prod(rows)).reshape(*rows, 1) * length)
    values = b.take(b.flatten(x), b.add(positions, starts), axis=0)
    return [b.swap_axes(each, axis, last) for each in (values, positions)]


@rewrite_call("scatter.src", "scatter.value", "scatter_add", any_scalars=True)
def scatter_by_positions(
    b: Builder, node: Node, x: Value, axis: int, indices: Value, written: Value | float
) -> Replacement:
    """Rewrite `scatter` as a `put`, and `scatter_add` as an `accumulate`, on the flat input."""
    if not x.rank or x.rank != indices.rank:
        return None
    (source,) = _in_result_type(b, node, written)
    for each in range(source.rank):
        source = b.narrow(source, each, 0, indices.shape[each])
    if _operator_name(node) == "scatter_add":
        write = functools.partial(b.apply, operators.accumulate)
    else:
        write = functools.partial(b.put, axis=0)
    values = b.broadcast(source, indices.shape)
    return scatter_into_vector(b, x, axis % x.rank, indices, values, write)
