"""Prints the IR as text, for dumps and tests."""

import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from lowerdeck.ir.graph import Graph, Module, Value
from lowerdeck.ir.types import dtype_name

_LISTED_ELEMENTS = 4


def format_module(module: Module) -> str:
    return "\n\n".join(format_graph(method.graph, name) for name, method in module.methods.items())


def format_graph(graph: Graph, name: str = "graph") -> str:
    """Return a graph as text, with each node's results, operands, attributes and module path."""
    numbers: dict[Value, int] = {}

    def use(value: Value) -> str:
        if value.data is None:
            return f"%{value.name or numbers.setdefault(value, len(numbers))}"
        if value.data.numel() <= _LISTED_ELEMENTS:
            return f"{value.type}{{{', '.join(f'{x:g}' for x in value.data.flatten().tolist())}}}"
        return f"@{value.name or 'constant'}:{value.type}"

    def declare(values: Iterable[Value]) -> str:
        return ", ".join(f"{use(value)}: {value.type}" for value in values)

    heading = f"{name}({declare(graph.inputs)}):\n"
    lines = [f"state {declare([value])}" for value in graph.states]
    for node in graph:
        attrs = [f"{key}={_format_attribute(value)}" for key, value in vars(node.attrs).items()]
        results, arguments = declare(node.outputs), ", ".join([*map(use, node.inputs), *attrs])
        comment = f"  # {node.origin.module}" if node.origin.module else ""
        lines.append(f"{results} = {node.op}({arguments}){comment}")
    lines += [f"update {use(target)} <- {use(value)}" for target, value in graph.updates.items()]
    lines.append(f"return {', '.join(map(use, graph.outputs))}")
    return heading + textwrap.indent("\n".join(lines), "  ")


def _format_attribute(attribute: Any) -> str:
    if isinstance(attribute, Graph):
        return f"{{\n{textwrap.indent(format_graph(attribute), '  ')}\n}}"
    if isinstance(attribute, tuple):
        return f"[{', '.join(map(_format_attribute, attribute))}]"
    return dtype_name(attribute) if isinstance(attribute, torch.dtype) else str(attribute)
