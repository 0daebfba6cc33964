"""Keeps a predicated branch from failing when it is not taken.

The phases of a model with Python state all run on every call, and so do the branches of a `cond` on
a target that has none. A branch that is not taken thus sees data that its predicate was meant to
keep from it. Each operand that could make an operator fail is therefore replaced by a harmless one,
unless the branch is taken.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import dims, ops
from lowerdeck.ir.builder import SMALL_CONSTANT_BYTES, Builder, fold
from lowerdeck.ir.graph import Graph, Node, Value
from lowerdeck.ir.ops.aten_call import fill_operands
from lowerdeck.ir.traversal import ancestors

_MAY_OVERFLOW = (ops.add, ops.sub, ops.mul, ops.pow, ops.sum, ops.cumsum, ops.matmul, ops.linear)
_DIVISIONS = ("aten::div", "aten::fmod")
_HARMLESS_ARGUMENTS = {"index": 0, "indices": 0, "grid": 0, "mask": False}
"""A value that cannot make an `aten` node fail, by the name of the argument."""
_LARGEST_EVALUATED_BYTES = 64 * SMALL_CONSTANT_BYTES


@dataclass(frozen=True)
class Branch:
    """The nodes of one branch, and the condition under which their results are used."""

    is_taken: Value
    """A boolean of rank 0."""
    nodes: Sequence[Node]


def predicate_branches(graph: Graph, branches: Sequence[Branch]) -> None:
    """Guard the operands of each branch's nodes."""
    constants = _Constants(graph)
    for branch in branches:
        for node in branch.nodes:
            b = Builder.at(graph, node)
            for position, harmless in list(_harmless_operands(b, node, constants)):
                _guard_operand(b, branch, position, harmless)
            if node.op in (ops.cond, ops.scan):
                _guard_nested(node, branch.is_taken)
        _zero_incoming_integers(graph, branch, constants)


def _guard_nested(node: Node, is_taken: Value) -> None:
    """Pass the predicate to a node's graphs, and guard their nodes by it."""
    Graph.set_operands(node, [*node.inputs, is_taken])
    for nested in node.subgraphs:
        nested.inputs.append(Value(is_taken.type))
        predicate_branches(nested, [Branch(nested.inputs[-1], list(nested))])


def _guard_operand(b: Builder, branch: Branch, position: int, harmless: Value | float) -> None:
    operands = list(b.before.inputs)
    operands[position] = b.where(branch.is_taken, operands[position], harmless)
    b.graph.set_operands(b.before, operands)


def _harmless_operands(
    b: Builder, node: Node, constants: "_Constants"
) -> Iterator[tuple[int, Value | float]]:
    """Yield the position of each operand that can make a node fail, with a value that cannot."""
    if node.op is ops.check:
        yield 0, True
    elif node.op is ops.while_loop:
        yield 0, False
    elif constants.is_safe(node):
        return
    elif node.op is ops.take:
        yield 1, 0
    elif node.op is ops.put:
        # Some targets leave repeated indices undefined.
        indices, length = node.inputs[1], node.inputs[0].shape[node.attrs.axis]
        positions = b.iota(size=indices.shape[0])
        if dims.upper(indices.shape[0] - length) > 0:
            positions = b.minimum(positions, length - 1)
        yield 1, b.cast(positions, indices.dtype)
    elif node.op in (ops.floor_div, ops.remainder) and _is_integer(node.output):
        yield 1, 1
    elif node.op is ops.cast and _is_integer(node.output):
        # Casting NaN or infinity to an integer is undefined.
        if node.inputs[0].dtype.is_floating_point:
            yield 0, 0
    elif node.op is ops.aten:
        yield from _harmless_arguments(node)


def _harmless_arguments(node: Node) -> Iterator[tuple[int, float]]:
    is_division = node.attrs.overload._schema.name in _DIVISIONS and _is_integer(node.output)
    harmless = {"other": 1} if is_division else _HARMLESS_ARGUMENTS
    operands = [(position,) for position in range(len(node.inputs))]
    for name, argument in fill_operands(node.attrs.arguments, operands).items():
        for item in argument if isinstance(argument, list) else [argument]:
            if name in harmless and isinstance(item, tuple):
                yield item[0], harmless[name]


def _zero_incoming_integers(graph: Graph, branch: Branch, constants: "_Constants") -> None:
    """Feed zeros to an untaken branch's integer arithmetic, as a target may fail on overflow."""
    nodes = branch.nodes
    if not any(node.op in _MAY_OVERFLOW and _is_integer(node.output) for node in nodes):
        return
    inside = set(nodes)
    zeroed: dict[Value, Value] = {}
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            is_incoming = x.producer not in inside
            if is_incoming and _is_integer(x) and x.dtype.itemsize > 2 and constants.varies(x):
                if x not in zeroed:
                    zeroed[x] = Builder.at(graph, node).where(branch.is_taken, x, 0)
                graph.replace_uses(x, zeroed[x], [node])


def _is_integer(value: Value) -> bool:
    dtype = value.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


class _Constants:
    """Finds the values that depend only on constants. Guarding those would prevent folding."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._varying = {*graph.inputs, *graph.states}
        for node in graph:
            is_static = node.op is not ops.size_value and all(
                y.type.is_static for y in node.outputs
            )
            if not is_static or node.subgraphs or not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
        self._folded: dict[Value, Value] = {}

    def varies(self, value: Value) -> bool:
        return value in self._varying

    def is_safe(self, node: Node) -> bool:
        """Return whether the operands that could make a node fail are constants that do not."""
        if node.op in (ops.take, ops.put):
            indices, length = self._data(node.inputs[1]), node.inputs[0].shape[node.attrs.axis]
            return indices is not None and bool(
                ((indices >= 0) & (indices < dims.lower(length))).all()
            )
        if node.op in (ops.floor_div, ops.remainder):
            divisor = self._data(node.inputs[1]) if _is_integer(node.output) else None
            return divisor is not None and bool(divisor.all())
        return node.op in (ops.cast, ops.aten) and self._data(node.output) is not None

    def _data(self, value: Value) -> torch.Tensor | None:
        """Evaluate a value that depends only on constants, or return None if that fails."""
        if self.varies(value):
            return None
        needed = ancestors([value], stop_at=self._folded)
        for node in filter(needed.__contains__, self._graph) if needed else ():
            operands = [self._folded.get(x, x) for x in node.inputs]
            types, results = [y.type for y in node.outputs], None
            with contextlib.suppress(IndexError, RuntimeError):
                results = fold(node.op, operands, node.attrs, types, _LARGEST_EVALUATED_BYTES)
            self._folded.update(zip(node.outputs, results or node.outputs, strict=True))
        return self._folded.get(value, value).data
