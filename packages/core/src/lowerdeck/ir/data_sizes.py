"""Finds and replaces the sizes that depend on data.

A `define_size` node gives such a size its value. Other nodes name its symbol in their attributes
and types, and so depend on that node without reading its result.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from lowerdeck.ir import dims, ops
from lowerdeck.ir.dims import Dim, Expr, Symbol
from lowerdeck.ir.graph import Graph, Node
from lowerdeck.ir.types import TensorType


def size_definitions(graph: Graph) -> dict[Symbol, Node]:
    """Return the `define_size` node of each size that the graph takes from a tensor's value."""
    return {node.attrs.symbol: node for node in graph if node.op is ops.define_size}


def data_sizes_of(node: Node) -> set[Symbol]:
    """Return the sizes from data that a node's attributes, results and nested graphs name."""
    return set(_symbols_in((*vars(node.attrs).values(), *(y.type for y in node.outputs))))


def data_sizes_in(type: TensorType) -> set[Symbol]:
    """Return the sizes from data that a type's shape names."""
    return set(_symbols_in(type))


def _symbols_in(item: Any) -> Iterator[Symbol]:
    match item:
        case Expr():
            yield from (symbol for symbol in dims.symbols(item) if symbol.from_data)
        case TensorType() if not item.is_static:
            yield from _symbols_in(item.shape)
        case tuple():
            for part in item:
                yield from _symbols_in(part)
        case Graph():
            for node in item:
                yield from data_sizes_of(node)


def with_sizes(item: Any, sizes: Mapping[Symbol, Dim]) -> Any:
    """Return a size, a type or a tuple of attributes with some symbols replaced by other sizes."""
    match item:
        case Expr():
            return dims.substitute(item, sizes)
        case TensorType() if not item.is_static:
            return item.with_shape(with_sizes(item.shape, sizes))
        case tuple():
            return tuple(with_sizes(part, sizes) for part in item)
    return item
