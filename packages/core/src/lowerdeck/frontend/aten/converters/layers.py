"""Matrix products, softmax and attention."""

import functools
import math
from typing import Any

from lowerdeck.frontend.aten.converters.elementwise import scaled
from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless, static
from lowerdeck.ir import Op, Value, ops


@converts("linear")
def linear(b: CallBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    x, weight = b.promote(x), b.promote(weight)
    if bias and weight.rank == 2 and bias.shape == weight.shape[:1]:
        return b.linear(x, weight, b.promote(bias))
    product = b.reshape(b.linear(x, b.with_rank(weight, 2)), b.result.shape)
    return b.add(product, b.promote(bias)) if bias else product


@converts("matmul", "mm", "bmm", "mv", "dot")
def matmul(b: CallBuilder, left: Value, right: Value) -> Value:
    left, right = b.promote(left), b.promote(right)
    right = b.unsqueeze(right, 1) if right.rank == 1 else right
    is_matrix = right.rank == 2
    product = b.linear(left, b.swap_axes(right, 0, 1)) if is_matrix else b.matmul(left, right)
    return b.reshape(product, b.result.shape)


@converts("addmm", "baddbmm", "addmv")
def addmm(
    b: CallBuilder, addend: Value, left: Value, right: Value, beta: float, alpha: float
) -> Value:
    product = scaled(b, matmul(b, left, right), alpha)
    # With a beta of 0, PyTorch ignores even a NaN in the addend.
    return product if beta == 0 else b.add(product, scaled(b, addend, beta))


@converts("addbmm")
def addbmm(b: CallBuilder, addend: Value, left: Value, right: Value, **factors: float) -> Value:
    return addmm(
        b, addend, b.flatten(b.swap_axes(left, 0, 1), 1), b.flatten(right, 0, 2), **factors
    )


@converts("bilinear")
def bilinear(b: CallBuilder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    pairs = b.mul(b.unsqueeze(x, x.rank), b.unsqueeze(y, y.rank - 1))
    return linear(b, b.flatten(pairs, x.rank - 1), b.flatten(weight, 1), bias)


@converts("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    b: CallBuilder, rows: Value, experts: Value, stops: Value | None, *extras: Any
) -> Value:
    """Convert a mixture of experts, in which expert i multiplies rows stops[i - 1] to stops[i].

    Sizes cannot depend on data, so every expert multiplies all rows, and masks select the results.
    """
    decline_unless(rows.rank == 2 and experts.rank == 3 and not any(extras))
    assert stops
    count = static(experts.shape[0])
    positions = b.unsqueeze(b.cast(b.iota(size=rows.shape[0]), stops.dtype), 1)
    starts = b.narrow(b.pad_axis(stops, 0, 1, 0), 0, 0, count)
    masks = b.promote(b.logical_and(b.less_equal(starts, positions), b.less(positions, stops)))
    products = (
        b.mul(matmul(b, rows, b.select(experts, 0, index)), b.narrow(masks, 1, index, 1))
        for index in range(count)
    )
    return functools.reduce(b.add, products)


def _register_softmax(op: Op, *names: str) -> None:
    @converts(*names)
    def softmax(b: CallBuilder, x: Value, axis: int, *type_options: Any) -> Value:
        rows = b.with_rank(b.promote(x), max(x.rank, 1))
        axis, last = axis_of(rows, axis), rows.rank - 1
        # Moving the axis last, unlike swapping it, cancels the transposes of channels-last layers.
        order = [*range(axis), *range(axis + 1, rows.rank), axis]
        restored = [*range(axis), last, *range(axis, last)]
        return b.reshape(b.transpose(b.apply(op, b.transpose(rows, order)), restored), x.shape)


_register_softmax(ops.softmax, "softmax", "_softmax")
_register_softmax(ops.log_softmax, "log_softmax", "_log_softmax")


@converts("scaled_dot_product_attention")
def attention(
    b: CallBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | Value | None,
    enable_gqa: bool,
) -> Value:
    rank = max(b.result.rank, 3)
    query, key, value = (b.with_rank(b.promote(x), rank) for x in (query, key, value))
    depth = query.shape[-1]
    if scale is None:
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else b.rsqrt(b.promote(depth))
    if isinstance(scale, Value):
        query, scale = b.mul(query, b.promote(scale)), 1.0
    if query.shape[-3] == 1:
        heads = (1, *b.result.shape)[-3]
        query = b.broadcast(query, (*query.shape[:-3], heads, *query.shape[-2:]))
    if mask and causal:
        # The two masks are merged, since only both together show which queries see no key.
        rows, columns = b.iota(size=query.shape[-2]), b.iota(size=key.shape[-2])
        hidden = -math.inf if mask.dtype.is_floating_point else False
        mask, causal = b.where(b.less(b.unsqueeze(rows, 1), columns), hidden, mask), False
    if mask and mask.dtype.is_floating_point:
        mask = b.promote(mask)
    masks = [b.with_rank(mask, rank)] if mask else []
    result = b.attention(query, key, value, *masks, scale=scale, causal=causal)
    return b.reshape(result, b.result.shape)
