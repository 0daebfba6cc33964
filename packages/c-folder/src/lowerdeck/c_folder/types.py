"""The tensor types that a C folder can hold."""

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import shapes_are_static, support_rule
from lowerdeck.ir import Graph, Method, Node, Value, dtype_name

C_TYPES = {
    torch.float32: "float",
    torch.bool: "int8_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.int16: "int16_t",
    # Some toolchains define int32_t or int64_t as long, and then a pointer to one does not convert
    # to the `int *` or `long long *` that kernel libraries declare.
    torch.int32: "int",
    torch.int64: "long long",
}
"""The C type that a call sees a tensor's elements as. A boolean is an `int8_t` that is 0 or 1."""


@support_rule
def types_exist_in_c(node: Node) -> str | None:
    """Tensors are float32, boolean or integers."""
    odd = next((x.dtype for x in (*node.inputs, *node.outputs) if x.dtype not in C_TYPES), None)
    advice = "convert the model and its inputs with `.float()`"
    return f"one is {dtype_name(odd)}; {advice}" if odd else None


def check_io_types(method: Method) -> None:
    """Raise for an input, output or state that has no C type or no static shape.

    A target's support rules see only operators, and so miss a tensor that no operator touches.
    """
    graph = method.graph
    names = [port.name for port in (*method.inputs, *method.outputs) if port.type]
    names += [state.name for state in graph.states.values()]
    for name, value in zip(names, (*graph.inputs, *graph.outputs, *graph.states), strict=True):
        holder = Graph()
        holder.set_results([Value(value.type)])
        for rule in (types_exist_in_c, shapes_are_static):
            if reason := rule.refusal(holder.end):
                raise UnsupportedError(
                    f"`{name}` cannot be an input, output or state of a C folder, which requires "
                    f"that {reason}"
                )
