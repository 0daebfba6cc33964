"""Declares rewrites of the PyTorch operators that import leaves whole, as `aten` nodes."""

import functools
from collections.abc import Callable

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.ir.ops.aten_call import fill_operands
from lowerdeck.passes.rewriting import Replacement, Rewrite


def is_static(node: Node) -> bool:
    """Return whether all inputs and outputs of a node have static shapes."""
    return all(value.type.is_static for value in (*node.inputs, *node.outputs))


def rewrite_call(
    *names: str, any_shapes: bool = False, any_scalars: bool = False
) -> Callable[[Callable[..., Replacement]], Rewrite]:
    """Declare a rewrite of PyTorch operators (`scatter`) or single overloads (`scatter.src`).

    The function takes a builder, the node, and the arguments in the order of the schema. It sees
    dynamic shapes only with `any_shapes`. A scalar argument is always a Python number, unless
    `any_scalars` admits one that `item()` computes at run time, which is then a `Value`.
    """

    def is_named(node: Node) -> bool:
        overload = node.attrs.overload.name().removeprefix("aten::")
        return overload in names or overload.partition(".")[0] in names

    def decorate(function: Callable[..., Replacement]) -> Rewrite:
        @functools.wraps(function)
        def with_arguments(b: Builder, node: Node) -> Replacement:
            if not is_named(node) or not (any_shapes or is_static(node)):
                return None
            if not any_scalars and _takes_item(node):
                return None
            # Nodes left off the target are then reported as the operator that the user wrote.
            b.inherit(node)
            return function(b, node, *fill_operands(node.attrs.arguments, node.inputs).values())

        return Rewrite((ops.aten,), with_arguments, is_for=is_named)

    return decorate


def _takes_item(node: Node) -> bool:
    """Return whether a scalar argument of the call is read from a tensor at run time."""
    arguments = fill_operands(node.attrs.arguments, node.inputs)
    return any(
        isinstance(arguments[each.name], Value) and "Tensor" not in str(each.type)
        for each in node.attrs.overload._schema.arguments
    )
