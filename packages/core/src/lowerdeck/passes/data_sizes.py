"""Finds the bounds of the sizes that depend on data, at which their memory is planned."""

import itertools
from collections.abc import Mapping, Set
from dataclasses import replace

from lowerdeck import limits
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Builder, Dim, Graph, Method, Node, Symbol, Value, dims, ops
from lowerdeck.ir.data_sizes import data_sizes_of, with_sizes
from lowerdeck.ir.op import Attrs
from lowerdeck.passes.constants import folding
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.ranges import value_range
from lowerdeck.passes.rewriting import apply_rewrites


def bound_data_sizes(method: Method) -> None:
    """Narrow each size from data to the range that its number is proved to lie in.

    Sizes that are taken from the same number become one, and a size that has only one possible
    value becomes static. A size that is left without a bound is an error.
    """
    graph = method.graph
    if all(node.op is not ops.define_size for node in graph.all_nodes()):
        return
    for each in graph.all_graphs():
        apply_rewrites(each, [folding(limit_bytes=0, may_not_run=each is not graph)])
        merge_duplicates(each)
    sizes = _SizeNarrower().narrow(graph, {})
    method.outputs = [
        replace(port, type=with_sizes(port.type, sizes), literal=with_sizes(port.literal, sizes))
        for port in method.outputs
    ]
    # An unused size inside a nested graph must not keep one outside it, so those come first.
    for each in reversed(list(graph.all_graphs())):
        merge_duplicates(each)
        _erase_unused_sizes(each, returned_sizes(method))
    _refuse_unbounded(graph)


def returned_sizes(method: Method) -> set[Symbol]:
    """Return the symbols of the sizes that a method returns as numbers."""
    sizes = (port.literal for port in method.outputs if isinstance(port.literal, dims.Expr))
    return {symbol for size in sizes for symbol in dims.symbols(size)}


class _SizeNarrower:
    """Replaces symbols by narrower ones, which it names n0, n1 and so on."""

    def __init__(self) -> None:
        self._names = (f"n{number}" for number in itertools.count())

    def narrow(self, graph: Graph, outer: Mapping[Symbol, Dim]) -> dict[Symbol, Dim]:
        """Rewrite a graph in running order, and return what has replaced each symbol."""
        sizes = dict(outer)
        taken_from: dict[Value, Dim] = {}
        for value in graph.inputs:
            value.type = with_sizes(value.type, sizes)
        for node in graph:
            node.attrs = Attrs({k: with_sizes(v, sizes) for k, v in vars(node.attrs).items()})
            for value in node.outputs:
                value.type = with_sizes(value.type, sizes)
            for nested in node.subgraphs:
                self.narrow(nested, sizes)
            if node.op is ops.define_size:
                symbol, number = node.attrs.symbol, node.inputs[0]
                sizes[symbol] = taken_from[number] = self._define(graph, node, taken_from)
        return sizes

    def _define(self, graph: Graph, node: Node, taken_from: Mapping[Value, Dim]) -> Dim:
        """Return the size that a `define_size` gives. Erase the node if that size exists."""
        symbol, (number,) = node.attrs.symbol, node.inputs
        copied = number.made_by(ops.size_value)
        known: Dim | None = copied.attrs.size if copied else taken_from.get(number)
        least, most = value_range(number) if known is None else dims.bounds(known)
        low, high = int(max(least, symbol.low)), int(min(most, symbol.high))
        is_proved = (low, high) == (least, most)
        if is_proved and known is not None and dims.as_symbol(known):
            graph.erase(node)
            return known
        if low >= high:
            _replace_by_check(graph, node)
            return high
        narrowed = Symbol(next(self._names), low, high, from_data=True)
        node.attrs = Attrs(vars(node.attrs) | {"symbol": narrowed})
        return dims.of(narrowed)


def _erase_unused_sizes(graph: Graph, returned: Set[Symbol]) -> None:
    """Erase each `define_size` whose size is neither named by a node nor among the `returned`."""
    used = set(returned)
    for node in reversed(list(graph)):
        if node.op is ops.define_size and node.attrs.symbol not in used:
            _replace_by_check(graph, node)
        elif not node.is_erased:
            used |= data_sizes_of(node)


def _replace_by_check(graph: Graph, node: Node) -> None:
    """Erase a `define_size`, and keep the part of its range check that is not proved."""
    b, symbol, (number,) = Builder.at(graph, node), node.attrs.symbol, node.inputs
    least, most = value_range(number)
    if least < symbol.low:
        b.check(b.less_equal(symbol.low, number), message=node.attrs.message)
    if most > symbol.high:
        b.check(b.less_equal(number, symbol.high), message=node.attrs.message)
    graph.erase(node)


def _refuse_unbounded(graph: Graph) -> None:
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.type.depends_on_data and value.type.max_elements >= limits.TENSOR_ELEMENTS:
                raise UnsupportedError(
                    "A size depends on a tensor's values and has no upper bound that fits in "
                    f"memory, which is planned at the bound.\n  {node.origin}\n"
                    "  State the bound, as in `torch._check(n <= 100)` for a number from "
                    "`.item()` or for `n = y.shape[0]`, or clamp the tensor that decides the size."
                )


def refuse_undefined_sizes(graph: Graph) -> None:
    """Raise if a node names a size that neither an input's shape nor a `define_size` gives."""
    nodes = list(graph.all_nodes())
    defined = {node.attrs.symbol for node in nodes if node.op is ops.define_size}
    for node in nodes:
        if undefined := sorted(data_sizes_of(node) - defined, key=str):
            raise UnsupportedError(
                f"A compiled model cannot compute the size {undefined[0]}.\n  {node.origin}\n"
                "  Compute it in the model with integer arithmetic and pass it as a size, or make "
                "the sizes that it uses static."
            )
