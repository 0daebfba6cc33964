"""Interval analysis: bounds on a value's elements, proved without running the graph.

Bounds on integers are exact Python ints, and allow for wrap-around. Bounds on floats allow for
rounding, and say nothing about NaN. Each value's range is computed once and cached, which is sound
because a rewrite never changes what a value holds.
"""

import math
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from lowerdeck.ir import Graph, Node, Op, Trait, Value, dims, ops
from lowerdeck.ir.ops.aten_call import aten_name

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)

_FLOAT_SLACK = 2.0**-6
"""An upper bound on the relative error of any one operator, even in bfloat16."""

_cache: WeakKeyDictionary[Value, Range] = WeakKeyDictionary()


def value_range(value: Value, depth: float = math.inf) -> Range:
    """Return a lower and an upper bound on the elements of a value that are not NaN.

    `depth` limits the work: if a longer chain of operators than that would have to be analysed, the
    result is the range of the value's type.
    """
    if value.quant:
        return ANY
    # The stack is explicit, since a graph can be deeper than Python's recursion limit.
    pending = [(value, 1)]
    while value not in _cache:
        top, distance = pending[-1]
        if top.producer and distance > depth:
            return type_range(value.dtype)
        node = top.producer
        operands = node.inputs if node and node.op in _RULES and top not in _cache else ()
        if missing := [x for x in operands if x.producer and not x.quant and x not in _cache]:
            pending += [(x, distance + 1) for x in missing]
        elif pending.pop()[0] not in _cache:
            _cache[top] = _computed_range(top)
    return _cache[value]


def type_range(dtype: torch.dtype) -> Range:
    """Return the least and the greatest number that a type holds."""
    if dtype.is_floating_point or dtype.is_complex:
        return ANY
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(value: Value, dtype: torch.dtype) -> bool:
    """Return whether every element of a value is proved to fit in the integer type `dtype`."""
    return _is_within(value_range(value), type_range(dtype))


def may_overflow(node: Node) -> bool:
    """Return whether the exact result of integer arithmetic may lie outside its type, and wrap."""
    return node.op in _ARITHMETIC and not _is_within(
        _ARITHMETIC[node.op](node), type_range(node.output.dtype)
    )


def forget_ranges(graph: Graph) -> None:
    """Drop the cached ranges of a graph, after a change that may allow tighter ones."""
    for node in graph.all_nodes():
        for value in node.outputs:
            _cache.pop(value, None)


def _is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _computed_range(value: Value) -> Range:
    whole, node = type_range(value.dtype), value.producer
    if value.dtype.is_complex:
        return whole
    if value.data is not None:
        return _data_range(value.data) if value.data.numel() else whole
    if node and Trait.CONTROL_FLOW in node.op.traits:
        return _result_of_nested(node, node.outputs.index(value))
    if not node or node.op not in _RULES or value.dtype == torch.bool:
        return whole
    if value is not node.output:
        # The indices that `sort` and `topk` give lie along some axis of their input.
        is_ranking = aten_name(node.attrs.overload) in ("sort", "topk")
        return (0, max(node.inputs[0].type.max_shape, default=1) - 1) if is_ranking else whole
    low, high = _decomposed_remainder(node) or _RULES[node.op](node)
    if not low <= high:
        return whole
    if not value.dtype.is_floating_point:
        return (low, high) if _is_within((low, high), whole) else whole
    if node.op in _SELECTIONS:
        return low, high
    limits = torch.finfo(value.dtype)
    return _rounded_down(low, limits), -_rounded_down(-high, limits)


def _result_of_nested(node: Node, position: int) -> Range:
    """Return the range of a branch's or a loop's result, whatever its graphs' inputs may be."""
    sources = [graph.outputs[position] for graph in node.subgraphs]
    if position < vars(node.attrs).get("carried", 0):
        sources.append(node.inputs[position])
    return _hull(map(value_range, sources))


def _data_range(data: torch.Tensor) -> Range:
    if data.dtype.itemsize == 1 and data.is_floating_point():
        data = data.float()
    if not data.is_floating_point():
        if data.dtype.itemsize > 1 and not data.dtype.is_signed:
            return type_range(data.dtype)
        return int(data.min()), int(data.max())
    low, high = data.min().item(), data.max().item()
    return (low, high) if low <= high else ANY


def _rounded_down(bound: float, limits: torch.finfo) -> float:
    """Lower a bound so that it still holds after rounding, overflow and underflow."""
    if bound >= 0:
        return min(bound, limits.max) * (1 - _FLOAT_SLACK) if bound >= 2 * limits.tiny else 0.0
    bound = min(bound * (1 + _FLOAT_SLACK), -limits.tiny)
    return bound if bound >= limits.min else -math.inf


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _product(left: Range, right: Range) -> Range:
    # Zero times infinity is NaN, which a range leaves out.
    corners = [x * y if x and y else 0 for x in left for y in right]
    return min(corners), max(corners)


def _first(node: Node) -> Range:
    return value_range(node.inputs[0])


def _add(node: Node) -> Range:
    left, right = map(value_range, node.inputs)
    return left[0] + right[0], left[1] + right[1]


def _sub(node: Node) -> Range:
    left, right = map(value_range, node.inputs)
    return left[0] - right[1], left[1] - right[0]


def _neg(node: Node) -> Range:
    low, high = _first(node)
    return -high, -low


def _abs(node: Node) -> Range:
    low, high = _first(node)
    return max(low, -high, 0), max(-low, high)


def _mul(node: Node) -> Range:
    left, right = node.inputs
    if left is right:
        return _product(_abs(node), _abs(node))
    return _product(value_range(left), value_range(right))


def _sum(node: Node) -> Range:
    shape = node.inputs[0].shape
    if node.op is ops.cumsum:
        counts = 1, dims.upper(shape[node.attrs.axis])
    else:
        counts = dims.bounds(dims.product(shape[axis] for axis in node.attrs.axes))
    return _sign_of(_first(node)) if _is_float(node) else _product(_first(node), counts)


def _sign_of(terms: Range) -> Range:
    """Return the range of a float sum. Only its sign is certain, as its error grows with length."""
    return 0 if terms[0] >= 0 else -math.inf, 0 if terms[1] <= 0 else math.inf


def _floor_div(node: Node) -> Range:
    if _is_float(node):
        return ANY
    dividends, (low, high) = map(value_range, node.inputs)
    divisors = [each for each in (low, -1, 1, high) if each and low <= each <= high]
    quotients = [x // divisor for x in dividends for divisor in divisors]
    return (min(quotients), max(quotients)) if quotients else ANY


def _remainder(x: Value, divisor: Value) -> Range:
    (low, high), (least, most) = value_range(x), value_range(divisor)
    if x.dtype.is_floating_point:
        return min(least, 0), max(most, 0)
    if low >= 0 and least > 0:
        return 0, min(high, most - 1)
    return min(least + 1, 0), max(most - 1, 0)


def _decomposed_remainder(node: Node) -> Range | None:
    """Return the range of `x - x // d * d` on integers, far tighter than its terms would give."""
    multiple = node.op is ops.sub and not _is_float(node) and node.inputs[1].made_by(ops.mul)
    quotient = multiple and multiple.inputs[0].made_by(ops.floor_div)
    if not multiple or not quotient or quotient.inputs != (node.inputs[0], multiple.inputs[1]):
        return None
    return _remainder(*quotient.inputs)


def _extreme(node: Node) -> Range:
    choose = max if node.op is ops.maximum else min
    left, right = map(value_range, node.inputs)
    return choose(left[0], right[0]), choose(left[1], right[1])


def _reduced_extreme(node: Node) -> Range:
    """Return the range of `amax` or `amin`, including their result for an empty selection."""
    (x,), (low, high) = node.inputs, _first(node)
    if not x.type.depends_on_data:
        return low, high
    identity = ops.identity_of_extreme(x.dtype, node.op is ops.amax)
    return min(low, identity), max(high, identity)


def _clamp(node: Node) -> Range:
    least = -math.inf if node.attrs.low is None else node.attrs.low
    most = math.inf if node.attrs.high is None else node.attrs.high
    low, high = (min(max(bound, least), most) for bound in _first(node))
    return _in_type(node, low, high)


def _pad(node: Node) -> Range:
    fill = node.attrs.value
    return (
        _first(node) if math.isnan(fill) else _in_type(node, *_hull([_first(node), (fill, fill)]))
    )


def _cast(node: Node) -> Range:
    (x,) = node.inputs
    low, high = value_range(x)
    if x.quant and x.quant.is_per_tensor and not x.dtype.is_floating_point:
        # The integer implementation of this cast may round by a step.
        reach = max(abs(limit - x.quant.zero_point) for limit in x.quant.limits) + 1
        low, high = -reach * x.quant.scale - 1, reach * x.quant.scale + 1
    return _in_type(node, low, high)


def _in_type(node: Node, low: float, high: float) -> Range:
    """Convert bounds to a node's result type, rounding towards zero for integers as a cast does."""
    if _is_float(node):
        return float(low), float(high)
    return (int(low), int(high)) if math.isfinite(low) and math.isfinite(high) else ANY


def _rounded(node: Node) -> Range:
    low, high = _first(node)
    return low - 1 if low < 0 else 0, high + 1 if high > 0 else 0


def _rescale(node: Node) -> Range:
    x, multipliers, shifts = node.inputs
    steps = [bound - node.attrs.input_zero_point for bound in value_range(x)]
    low, high = _product((steps[0], steps[1]), _hull([(0, 0), value_range(multipliers)]))
    unit, offset = 2 ** value_range(shifts)[0], node.attrs.output_zero_point
    return low // unit + offset, high // unit + 1 + offset


def _shift_right(node: Node) -> Range:
    numbers, shifts = map(value_range, node.inputs)
    if not _is_within(shifts, (0, 31)):
        return ANY
    results = [(x + 2**shift // 2) // 2**shift for x in numbers for shift in shifts]
    return min(results), max(results)


def _linear(node: Node) -> Range:
    # Weights come last among the operands, so they are scanned only if the input is non-negative.
    keeps_sign = _is_float(node) and all(value_range(x)[0] >= 0 for x in node.inputs)
    return (value_range(node.inputs[2])[0], math.inf) if keeps_sign else ANY


def _position(node: Node) -> Range:
    size = node.attrs.size if node.op is ops.iota else node.inputs[0].shape[node.attrs.axes[0]]
    return 0, dims.upper(size) - 1


def _aten(node: Node) -> Range:
    """Return the range of the first result of an `aten` node that selects or masks elements."""
    name = aten_name(node.attrs.overload)
    if name in ("gather", "sort", "topk"):
        return _first(node)
    if name != "bitwise_and":
        return ANY
    operands = ops.fill_operands(node.attrs.arguments, node.inputs).values()
    ranges = [value_range(x) if isinstance(x, Value) else (x, x) for x in operands]
    masks = [int(high) for low, high in ranges if low >= 0]
    return (0, min(masks)) if masks else ANY


def _is_float(node: Node) -> bool:
    return node.output.dtype.is_floating_point


_Rules = dict[Op, Callable[[Node], Range]]

_ARITHMETIC: _Rules = {
    ops.add: _add,
    ops.sub: _sub,
    ops.neg: _neg,
    ops.abs: _abs,
    ops.mul: _mul,
    ops.sum: _sum,
    ops.cumsum: _sum,
    ops.floor_div: _floor_div,
}
"""Rules that give the range of the exact result, before it is wrapped or rounded."""

_SELECTIONS: _Rules = {
    **dict.fromkeys((ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.take), _first),
    **dict.fromkeys((ops.amax, ops.amin), _reduced_extreme),
    ops.reinterpret: _first,
    ops.concat: lambda node: _hull(map(value_range, node.inputs)),
    ops.put: lambda node: _hull(map(value_range, node.inputs[::2])),
    ops.where: lambda node: _hull(map(value_range, node.inputs[1:])),
    ops.maximum: _extreme,
    ops.minimum: _extreme,
}
"""Rules for operators whose result elements are elements of an operand, and so never rounded."""

_RULES: _Rules = {
    **_ARITHMETIC,
    **_SELECTIONS,
    **dict.fromkeys((ops.iota, ops.argmax, ops.argmin), _position),
    **dict.fromkeys((ops.floor, ops.ceil, ops.round), _rounded),
    **dict.fromkeys((ops.mean, ops.avg_pool), lambda node: _sign_of(_first(node))),
    **dict.fromkeys((ops.sigmoid, ops.softmax), lambda node: (0, 1)),
    **dict.fromkeys((ops.tanh, ops.sin, ops.cos), lambda node: (-1, 1)),
    ops.exp: lambda node: (0, math.inf),
    ops.max_pool: _first,
    ops.nonzero: lambda node: (0, max(node.inputs[0].type.max_shape) - 1),
    ops.size_value: lambda node: dims.bounds(node.attrs.size),
    ops.remainder: lambda node: _remainder(*node.inputs),
    ops.clamp: _clamp,
    ops.pad: _pad,
    ops.cast: _cast,
    ops.linear: _linear,
    ops.aten: _aten,
    ops.rescale: _rescale,
    ops.shift_right: _shift_right,
}
