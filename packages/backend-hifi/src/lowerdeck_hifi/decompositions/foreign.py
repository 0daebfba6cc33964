"""PyTorch operators that the IR lacks, and that our own C can do."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, must_be_exact, rewrite
from lowerdeck_hifi import operators

_LOGARITHMS = ("log2", "log10")


def _call(node: Node) -> tuple[str, dict[str, Any]]:
    """The operator's bare name and its arguments, or no name if a shape is dynamic."""
    is_static = all(x.type.is_static for x in (*node.inputs, *node.outputs))
    name = node.attrs.overload.overloadpacket.__name__ if is_static else ""
    return name, ops.fill_operands(node.attrs.arguments, node.inputs)


@rewrite(ops.aten)
def function_in_c(b: Builder, node: Node) -> Replacement:
    """Inverse and hyperbolic functions, `fmod`, truncating division and bitwise operators are a
    `c_function`.
    """
    (name, arguments), dtype = _call(node), node.output.dtype
    if name == "bitwise_not":
        name, arguments = "bitwise_xor", {**arguments, "other": -1}
    elif name == "div" and arguments.pop("rounding_mode", None) == "trunc":
        name = "trunc_div"
    if name not in operators.FUNCTIONS or name in _LOGARITHMS:
        return None
    operands = [b.cast(b.tensor(x, dtype), dtype) for x in arguments.values()]
    if name == "trunc_div" and dtype.is_floating_point:
        quotient = b.div(*operands)
        return b.where(b.less(quotient, 0), b.ceil(quotient), b.floor(quotient))
    return b.apply(operators.c_function, *operands, name=name)


@rewrite(ops.aten)
def exact_logarithm_in_c(b: Builder, node: Node) -> Replacement:
    """A `log2` or `log10` that is rounded or returned is a `c_function`."""
    name, _ = _call(node)
    is_wanted = name in _LOGARITHMS and must_be_exact(node.output)
    return b.apply(operators.c_function, *node.inputs, name=name) if is_wanted else None


@rewrite(ops.aten)
def product_by_reduction(b: Builder, node: Node) -> Replacement:
    """`prod` is a `reduce_product`."""
    name, arguments = _call(node)
    if name != "prod":
        return None
    x = b.cast(arguments["self"], node.output.dtype)
    x, axis = (x, arguments["dim"] % x.rank) if "dim" in arguments and x.rank else (b.flatten(x), 0)
    return b.reshape(b.apply(operators.reduce_product, x, axes=[axis]), node.output.shape)


@rewrite(ops.aten)
def top_by_positions(b: Builder, node: Node) -> Replacement:
    """`topk` and `sort` are `sorted_positions` and a lookup."""
    name, arguments = _call(node)
    if name != "topk" or not node.output.rank:
        return None
    last = node.output.rank - 1
    axis = arguments["dim"] % node.output.rank
    x = b.swap_axes(arguments["self"], axis, last)
    positions = b.apply(
        operators.sorted_positions, x, count=arguments["k"], descending=arguments["largest"]
    )
    *rows, length = x.type.max_shape
    starts = b.constant(torch.arange(math.prod(rows)).reshape(*rows, 1) * length)
    values = b.take(b.flatten(x), b.add(positions, starts), axis=0)
    return [b.swap_axes(each, axis, last) for each in (values, positions)]


@rewrite(ops.aten)
def scatter_by_positions(b: Builder, node: Node) -> Replacement:
    """`scatter` and `scatter_add` write to the flattened input."""
    name, arguments = _call(node)
    if name not in ("scatter", "scatter_add") or "reduce" in arguments:
        return None
    x, indices = arguments["self"], arguments["index"]
    if not x.rank or x.rank != indices.rank:
        return None
    source = b.tensor(arguments["src" if "src" in arguments else "value"], x.dtype)
    for axis in range(source.rank):
        source = b.narrow(source, axis, 0, indices.shape[axis])
    # With the indexed axis first, an index out of range is so in the flattened input too.
    axis = arguments["dim"] % x.rank
    x, indices, source = (
        b.swap_axes(b.broadcast(each, indices.shape) if each is source else each, 0, axis)
        for each in (x, indices, source)
    )
    others = torch.arange(math.prod(x.type.max_shape[1:])).reshape(x.type.max_shape[1:])
    offsets = b.constant(others[tuple(map(slice, indices.shape[1:]))])
    indices = b.cast(indices, torch.int64)
    if others.numel() > 1:
        # A huge index could else wrap around into the range when it is multiplied.
        indices = b.minimum(b.maximum(indices, -1), x.type.max_shape[0])
    positions = b.add(b.mul(indices, others.numel()), offsets)
    operands = (b.flatten(each) for each in (x, positions, source))
    write: Callable[..., Value] = b.accumulate if name == "scatter_add" else b.put
    written = write(*operands, **({} if name == "scatter_add" else {"axis": 0}))
    return b.swap_axes(b.reshape(written, x.shape), 0, axis)
