"""PyTorch operators that import leaves whole, since a runtime's kernel does them best."""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Value, ops, with_size
from lowerdeck.ir.ops.foreign import fill_operands
from lowerdeck.passes.decompositions.functions import exp_minus_one
from lowerdeck.passes.rewriting import Replacement, rewrite


def _sign(b: Builder, x: Value) -> Value:
    return b.sub(b.cast(b.less(0, x), x.dtype), b.cast(b.less(x, 0), x.dtype))


def _log_one_plus(b: Builder, x: Value) -> Value:
    series = b.mul(x, b.add(b.mul(x, b.sub(b.mul(x, 1 / 3), 0.5)), 1.0))
    return b.where(b.less(b.abs(x), 0.02), series, b.log(b.add(x, 1.0)))


_FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "aten::sign": _sign,
    "aten::isnan": lambda b, x: b.not_equal(x, x),
    "aten::isinf": lambda b, x: b.equal(b.abs(x), math.inf),
    "aten::expm1": exp_minus_one,
    "aten::log1p": _log_one_plus,
    "aten::tan": lambda b, x: b.div(b.sin(x), b.cos(x)),
}


@rewrite(ops.aten)
def function_by_parts(b: Builder, node: Node) -> Replacement:
    """`sign`, `isnan`, `isinf`, `expm1`, `log1p` and `tan` of floats are written out."""
    function = _FUNCTIONS.get(node.attrs.overload.name())
    if not function or not node.inputs[0].dtype.is_floating_point:
        return None
    return function(b, node.inputs[0])


@rewrite(ops.aten)
def gather_by_take(b: Builder, node: Node) -> Replacement:
    """`gather` is a lookup in the flattened input."""
    if node.attrs.overload.name() != "aten::gather" or not node.output.rank:
        return None
    arguments = fill_operands(node.attrs.arguments, node.inputs)
    x, indices = arguments["self"], arguments["index"]
    if x.rank != indices.rank:
        return None
    axis = arguments["dim"] % x.rank
    # With the indexed axis first, an index out of range is so in the flattened input too.
    order = (axis, *(other for other in range(x.rank) if other != axis))
    others = x.type.with_shape(with_size(x.shape, axis, 1))
    kept = tuple(map(slice, with_size(indices.shape, axis, 1)))
    offsets = b.constant(torch.arange(others.max_elements).reshape(others.max_shape)[kept])
    places = b.add(b.mul(b.cast(indices, torch.int64), others.max_elements), offsets)
    return b.take(b.flatten(b.transpose(x, order)), places, axis=0)
