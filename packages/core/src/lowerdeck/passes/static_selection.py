"""Removes the size of a selection from a graph, for targets that need static shapes.

A model such as `y[mask] = layer(x[mask])` has static results. The layer can run on every row
instead, and the mask applies where the rows are written back or added up.
"""

import torch

from lowerdeck.ir import Builder, Graph, Method, Node, Symbol, Trait, Value, dims, ops, with_size
from lowerdeck.ir.data_sizes import data_sizes_in, data_sizes_of, size_definitions, with_sizes
from lowerdeck.ir.ops.aten_call import aten_name, fill_operands
from lowerdeck.passes.constants import integers
from lowerdeck.passes.data_sizes import returned_sizes
from lowerdeck.passes.rewriting import discard_unused

_ALONG_LAST_AXIS = (ops.linear, ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm)
_ALONG_BATCH = (ops.conv, ops.conv_transpose, ops.avg_pool, ops.max_pool, ops.resize_bilinear)


class _MixesRows(Exception):  # noqa: N818
    """Raised where a node's result would change if it also saw the rows that are not selected."""


def _require(condition: object) -> None:
    if not condition:
        raise _MixesRows


def make_selections_static(method: Method) -> None:
    """Rewrite each selection whose size reaches no result, if its rows are computed one by one."""
    for graph in method.graph.all_graphs():
        _make_static(graph, returned_sizes(method).union(*_sizes_read_by(graph.end)))


def _make_static(graph: Graph, returned: set[Symbol]) -> None:
    for symbol, definition in size_definitions(graph).items():
        if symbol in returned or not (mask := _counted_mask(definition)):
            continue
        nodes = [
            node for node in graph if symbol in data_sizes_of(node).union(*_sizes_read_by(node))
        ]
        selection = _Selection(graph, definition, mask)
        try:
            results = {node: selection.on_all_rows(node) for node in nodes}
        except _MixesRows:
            discard_unused(graph, reversed(selection.created))
            continue
        for node, result in results.items():
            if symbol not in data_sizes_in(node.output.type):
                graph.replace_uses(node.output, result)
            if node.op is ops.check:
                graph.erase(node)
        graph.erase(definition)
        graph.erase_unused()


def _sizes_read_by(node: Node) -> list[set[Symbol]]:
    return [data_sizes_in(x.type) for x in node.inputs]


def _counted_mask(definition: Node) -> Value | None:
    """Return the static mask whose true elements a `define_size` counts, if any count may occur."""
    number, symbol = definition.inputs[0], definition.attrs.symbol
    reshaped = number.made_by(ops.reshape)
    total = reshaped and reshaped.inputs[0].made_by(ops.sum)
    counted = total and total.inputs[0].made_by(ops.cast)
    mask = counted.inputs[0] if counted else None
    if not mask or mask.dtype != torch.bool or not mask.type.is_static:
        return None
    return mask if (symbol.low, symbol.high) == (0, mask.type.max_elements) else None


class _Selection:
    """Builds, beside each node on the rows that a mask selects, the same node on all rows."""

    def __init__(self, graph: Graph, definition: Node, mask: Value) -> None:
        self.created: list[Node] = []
        self._graph, self._mask = graph, mask
        self._symbol: Symbol = definition.attrs.symbol
        self._count, self._size = definition.inputs[0], dims.of(self._symbol)
        self._on_all_rows: dict[Value, Value] = {}

    def on_all_rows(self, node: Node) -> Value:
        """Return a node's result with a row for every element of the mask, if it has rows."""
        b = Builder.at(self._graph, node)
        b.created = self.created
        _require(len(node.outputs) == 1)
        for value in (*node.inputs, node.output):
            self._axis(value)
        operands = [self._on_all_rows.get(x, x) for x in node.inputs]
        self._on_all_rows[node.output] = self._build(b, node, operands)
        return self._on_all_rows[node.output]

    def _axis(self, value: Value) -> int | None:
        """Return the axis along which a value has the selected rows, or None if it has none."""
        axes = [i for i, size in enumerate(value.shape) if self._symbol in dims.symbols(size)]
        _require([value.shape[axis] for axis in axes] in ([], [self._size]))
        return axes[0] if axes else None

    def _masked(self, b: Builder, x: Value, axis: int, other: Value | float) -> Value:
        """Return `x` with `other` in the rows that are not selected."""
        shape = with_size((1,) * x.rank, axis, x.shape[axis])
        return b.where(b.reshape(self._mask, shape), x, b.tensor(other, x.dtype))

    def _build(self, b: Builder, node: Node, operands: list[Value]) -> Value:
        axes = [self._axis(x) for x in node.inputs]
        if node.op is ops.nonzero:
            _require(node.inputs[0] is self._mask)
            return b.constant(torch.ones(self._mask.type.max_shape).nonzero())
        if node.op is ops.size_value:
            _require(node.attrs.size == self._size)
            return self._count
        if node.op is ops.check:
            assert axes[0] is not None
            return b.like(node, self._masked(b, operands[0], axes[0], True))
        if node.op is ops.put:
            return self._put(b, node, *operands)
        if node.op is ops.aten:
            return self._accumulate(b, node, operands)
        if Trait.REDUCTION in node.op.traits and axes[0] in node.attrs.axes:
            return self._reduce(b, node, operands[0])
        _require(self._keeps_rows_apart(node))
        if node.op is ops.take and axes[1] is not None:
            operands[1] = self._safe_indices(b, node, operands[1])
        everywhere = {self._symbol: self._mask.type.max_elements}
        attrs = {name: with_sizes(each, everywhere) for name, each in vars(node.attrs).items()}
        return b.apply(node.op, *operands, **attrs)

    def _keeps_rows_apart(self, node: Node) -> bool:
        """Return whether each row of a node's result depends only on that row of its operands."""
        op, axis = node.op, self._axis(node.output)
        if axis is None or not node.inputs:
            return False
        x, *others = node.inputs
        if Trait.ELEMENTWISE in op.traits:
            # An integer division may fail on a row that the model would have left out.
            is_division = op in (ops.floor_div, ops.remainder) and not x.dtype.is_floating_point
            return not is_division or others[0].is_constant
        if op is ops.reshape:
            return dims.product(x.shape[: self._axis(x)]) == dims.product(node.output.shape[:axis])
        if op is ops.slice:
            is_whole = (node.attrs.starts[axis], node.attrs.steps[axis]) == (0, 1)
            return is_whole and self._axis(x) == axis
        if op is ops.take:
            return bool(self._axis(x) != node.attrs.axis)
        if op is ops.matmul:
            return self._axis(x) != x.rank - 1
        if op in (ops.transpose, ops.broadcast) or Trait.REDUCTION in op.traits:
            return True
        if op is ops.concat:
            return bool(axis != node.attrs.axis)
        if any(self._axis(other) is not None for other in others):
            return False
        if op in _ALONG_LAST_AXIS:
            return axis < x.rank - 1
        return op in _ALONG_BATCH and axis == 0

    def _safe_indices(self, b: Builder, take: Node, indices: Value) -> Value:
        """Return indices that are in range also in the rows that are not selected."""
        axis, length = self._axis(take.inputs[1]), take.inputs[0].shape[take.attrs.axis]
        assert axis is not None
        listed = integers(indices)
        if listed and min(listed) >= 0 and max(listed) < dims.lower(length):
            return indices
        return self._masked(b, indices, axis, 0)

    def _reduce(self, b: Builder, node: Node, x: Value) -> Value:
        """Add up or average the selected rows, or find whether any or all of them are true."""
        axis, axes = self._axis(node.inputs[0]), node.attrs.axes
        assert axis is not None
        if node.op in (ops.amax, ops.amin) and x.dtype == torch.bool:
            return b.like(node, self._masked(b, x, axis, node.op is ops.amin))
        _require(node.op in (ops.sum, ops.mean))
        total = b.sum(self._masked(b, x, axis, 0), axes=axes)
        if node.op is ops.sum:
            return total
        per_row = dims.product(x.shape[each] for each in axes if each != axis)
        return b.div(total, b.mul(b.cast(self._count, x.dtype), per_row))

    def _put(self, b: Builder, node: Node, x: Value, indices: Value, values: Value) -> Value:
        """Write every row, with its old value unless it is selected."""
        axis, listed = node.attrs.axis, integers(indices) or []
        _require(self._axis(node.inputs[0]) is None and listed and len(set(listed)) == len(listed))
        _require(min(listed) >= 0 and max(listed) < dims.lower(x.shape[axis]))
        return b.like(
            node, x, indices, self._masked(b, values, axis, b.take(x, indices, axis=axis))
        )

    def _accumulate(self, b: Builder, node: Node, operands: list[Value]) -> Value:
        """Add every row at its index, as `index_add` does, with zeros unless it is selected."""
        _require(aten_name(node.attrs.overload) == "index_put")
        x, indices, values, accumulates = fill_operands(node.attrs.arguments, operands).values()
        _require(accumulates and self._axis(node.output) is None and indices[-1].is_constant)
        axis = len(indices) - 1
        terms = self._masked(b, values, axis, 0)
        return b.call(node.attrs.overload, x, indices, terms, True, types=[x.type])[0]
