"""Rewrites complex arithmetic on real and imaginary parts, since no target has complex tensors."""

import functools
from collections.abc import Callable, Sequence

from lowerdeck.ir import Builder, Graph, Node, Op, Trait, Value, ops
from lowerdeck.passes.constants import uniform

Parts = tuple[Value, Value]
"""The real and the imaginary part of a complex tensor."""
_Rule = Callable[..., Parts | Value | None]
"""Computes a node's result from a builder, the node and its operands. Complex ones are `Parts`."""

_LARGEST_EXPONENT = 16


def split_complex(graph: Graph) -> None:
    """Compute each real-valued result of complex arithmetic from real and imaginary parts.

    A complex operator that has no rule here stays in the graph, and the target refuses it.
    """
    known: dict[Value, Parts] = {}
    for node in graph:
        complex_inputs = [x for x in node.inputs if x.dtype.is_complex]
        if not complex_inputs and not node.output.dtype.is_complex:
            continue
        for x in complex_inputs:
            if x.data is not None and x not in known:
                known[x] = Value.constant(x.data.real, x.name), Value.constant(x.data.imag, x.name)
        rule = _RULES.get(node.op, _each_part if Trait.MOVEMENT in node.op.traits else None)
        if rule and all(x in known for x in complex_inputs):
            b = Builder.at(graph, node)
            result = rule(b, node, *(known.get(x, x) for x in node.inputs))
            if isinstance(result, Value):
                graph.replace_uses(node.output, result)
            elif result:
                shape = node.output.shape
                known[node.output] = b.broadcast(result[0], shape), b.broadcast(result[1], shape)
    if known:
        graph.erase_unused()


def _each_part(b: Builder, node: Node, *operands: Parts | Value) -> Parts:
    """Apply an operator that is linear in its complex operands to each part separately."""
    real, imag = (
        b.like(node, *(x if isinstance(x, Value) else x[side] for x in operands)) for side in (0, 1)
    )
    return real, imag


def _pad(b: Builder, node: Node, z: Parts) -> Parts:
    fill = complex(node.attrs.value)
    return b.like(node, z[0], value=fill.real), b.like(node, z[1], value=fill.imag)


def _product(b: Builder, multiply: Callable[[Value, Value], Value], y: Parts, z: Parts) -> Parts:
    """Multiply complex numbers, leaving out terms with a part that is all zeros."""

    def total(*terms: tuple[Value, Value, Op]) -> Value:
        kept = [term for term in terms if uniform(term[0]) != 0 and uniform(term[1]) != 0]
        products = [(multiply(left, right), op) for left, right, op in kept or terms[:1]]
        if len(products) == 2:
            return b.apply(products[1][1], products[0][0], products[1][0])
        return b.neg(products[0][0]) if products[0][1] is ops.sub else products[0][0]

    return (
        total((y[0], z[0], ops.add), (y[1], z[1], ops.sub)),
        total((y[0], z[1], ops.add), (y[1], z[0], ops.add)),
    )


def _bilinear(b: Builder, node: Node, y: Parts, z: Parts) -> Parts:
    return _product(b, functools.partial(b.like, node), y, z)


def _linear(b: Builder, node: Node, z: Parts, weight: Parts, bias: Parts) -> Parts:
    real, imag = _product(b, b.linear, z, weight)
    return b.add(real, bias[0]), b.add(imag, bias[1])


def _squared_magnitude(b: Builder, z: Parts) -> Value:
    return b.add(b.mul(z[0], z[0]), b.mul(z[1], z[1]))


def _divide(b: Builder, node: Node, y: Parts, z: Parts) -> Parts:
    divisor = z[0]
    if uniform(z[1]) != 0:
        y, divisor = _product(b, b.mul, y, (z[0], b.neg(z[1]))), _squared_magnitude(b, z)
    return b.div(y[0], divisor), b.div(y[1], divisor)


def _exp(b: Builder, node: Node, z: Parts) -> Parts:
    size = b.exp(z[0])
    return b.mul(size, b.cos(z[1])), b.mul(size, b.sin(z[1]))


def _pow(b: Builder, node: Node, z: Parts, exponent: Parts) -> Parts | None:
    count = uniform(exponent[0])
    if uniform(exponent[1]) != 0 or count is None or count not in range(1, _LARGEST_EXPONENT + 1):
        return None
    return functools.reduce(functools.partial(_product, b, b.mul), [z] * int(count))


def _cast(b: Builder, node: Node, x: Parts | Value) -> Parts | Value | None:
    dtype = node.output.dtype
    if not dtype.is_complex:
        return b.cast(x[0], dtype) if dtype.is_floating_point and isinstance(x, Sequence) else None
    real, imag = (x, b.tensor(0, x.dtype)) if isinstance(x, Value) else x
    return b.cast(real, dtype.to_real()), b.cast(imag, dtype.to_real())


def _aten(b: Builder, node: Node, *operands: Parts | Value) -> Parts | Value | None:
    """Resolve `complex`, `real` and `imag`, which import uses to enter and leave complex types."""
    match node.attrs.overload.name(), operands:
        case "aten::complex", (Value() as real, Value() as imag):
            return real, imag
        case "aten::real" | "aten::imag" as name, ((Value() as real, Value() as imag),):
            return real if name == "aten::real" else imag
    return None


_RULES: dict[Op, _Rule] = {
    **dict.fromkeys(
        (ops.add, ops.sub, ops.neg, ops.where, ops.sum, ops.mean, ops.cumsum), _each_part
    ),
    ops.pad: _pad,
    ops.mul: _bilinear,
    ops.matmul: _bilinear,
    ops.linear: _linear,
    ops.div: _divide,
    ops.exp: _exp,
    ops.pow: _pow,
    ops.cast: _cast,
    ops.aten: _aten,
}
