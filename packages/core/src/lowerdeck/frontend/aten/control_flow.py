"""Imports `torch.cond`, `while_loop`, `scan` and `map` as nodes with nested graphs.

A function is imported into a graph of its own, in which it may at first read outer values. Closing
the graph then turns those into operands. An outer tensor that the function writes in place becomes
one more result of a branch, or one more carried value of a loop.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.symbolic.conditions import as_boolean
from lowerdeck.frontend.symbolic.data_sizes import size_from
from lowerdeck.frontend.symbolic.scalars import Scalar, value_of
from lowerdeck.ir import Builder, Graph, TensorType, Value, close, dims, ops
from lowerdeck.ir.checker import types_agree
from lowerdeck.ir.data_sizes import data_sizes_in, size_definitions

RunGraph = Callable[[Graph, fx.GraphModule, Sequence[Any]], Sequence[Any]]
"""Imports an FX graph into an IR graph, given an operand for each placeholder."""


@dataclass(frozen=True)
class _Function:
    """A branch or a loop's step, imported into a graph that is not closed yet."""

    b: Builder
    results: Sequence[Any]
    """The value, size or Python number of each result."""
    writes: dict[Tensor, Value]
    """The new value of each outer root that the function writes."""


class ControlFlowImporter:
    """Imports one call of a higher-order operator, whose results have these `fakes`."""

    def __init__(self, b: Builder, run: RunGraph, fakes: Sequence[Any]) -> None:
        # Reports name the nodes that compute a predicate or a size by their own operators.
        self._b = Builder(b.graph, origin=b.origin.as_part())
        self._run, self._fakes = run, fakes

    def cond(
        self,
        predicate: Any,
        if_true: fx.GraphModule,
        if_false: fx.GraphModule,
        operands: Sequence[Any],
    ) -> list[Any]:
        b = self._b
        condition = _predicate(b, predicate)
        if condition.data is not None:
            return list(self._run(b.graph, if_true if condition.data else if_false, operands))

        def branch(function: fx.GraphModule) -> _Function:
            return self._import(operands, lambda inner: self._run(inner.graph, function, operands))

        first, second = branches = branch(if_true), branch(if_false)
        choices = list(zip(first.results, second.results, strict=True))
        varying = [i for i, (x, y) in enumerate(choices) if isinstance(x, Value) or x != y]
        written = list(first.writes | second.writes)
        bounds = {i: _bounds_of_unequal_axes(*choices[i], self._fakes[i]) for i in varying}
        for each in branches:
            outputs = [_padded(each.b, each.results[i], bounds[i]) for i in varying]
            outputs += [each.writes.get(root) or root.read(b) for root in written]
            sizes = (each.results[i].shape[axis] for i in varying for axis in bounds[i])
            outputs += [each.b.tensor(size, torch.int64) for size in sizes]
            each.b.graph.set_results(outputs or [b.constant(True)])
        graphs = first.b.graph, second.b.graph
        self._require_same_shapes(
            graphs[0].outputs, graphs[1].outputs, "The branches of `torch.cond`"
        )
        results = b.emit(
            ops.cond, [condition, *_closed(*graphs)], if_true=graphs[0], if_false=graphs[1]
        )
        for root, value in zip(written, results[len(varying) :], strict=False):
            root.write(b, value)
        computed = dict(zip(varying, results, strict=False))
        lengths = iter(results[len(varying) + len(written) :])
        for i in varying:
            for axis, bound in bounds[i].items():
                computed[i] = b.narrow(computed[i], axis, 0, size_from(b, next(lengths), bound))
        return [
            _wrap(computed[i], fake) if i in computed else _same_number(first.results[i], fake)
            for i, fake in enumerate(self._fakes)
        ]

    def while_loop(
        self,
        condition: fx.GraphModule,
        body: fx.GraphModule,
        initial: Sequence[Any],
        others: Sequence[Any],
    ) -> list[Any]:
        """Import a loop whose condition is computed ahead of it, and at the end of each step."""

        def goes_on(b: Builder, carried: Sequence[Any]) -> Value:
            (truth,) = self._run(b.graph, condition, [*carried, *others])
            return _predicate(b, truth)

        def step(b: Builder, inputs: Sequence[Value]) -> Sequence[Any]:
            carried = self._call_step(b, body, inputs[1:], others)
            return [goes_on(b, carried), *carried]

        starts = goes_on(self._b, initial)
        carried = [starts, *self._values(initial)]
        graph, operands, written = self._loop_body(step, carried, [], others)
        count = len(carried) + len(written)
        results = self._b.emit(ops.while_loop, operands, body=graph, carried=count)
        return self._loop_results(results, len(carried), written)[1:]

    def scan(
        self,
        body: fx.GraphModule,
        initial: Sequence[Any],
        xs: Sequence[Tensor],
        others: Sequence[Any],
    ) -> list[Any]:
        def step(b: Builder, inputs: Sequence[Value]) -> Sequence[Any]:
            return self._call_step(b, body, inputs, others)

        carried = self._values(initial)
        graph, operands, written = self._loop_body(step, carried, self._values(xs), others)
        counts = {"carried": len(carried) + len(written), "sequences": len(xs)}
        results = self._b.emit(ops.scan, operands, body=graph, reverse=False, **counts)
        return self._loop_results(results, len(carried), written)

    def map_impl(
        self, body: fx.GraphModule, xs: Sequence[Tensor], others: Sequence[Any]
    ) -> list[Any]:
        return self.scan(body, [], xs, others)

    def _values(self, items: Sequence[Any]) -> list[Value]:
        """Return each tensor's value, and each integer as a tensor of rank 0."""
        return [self._b.tensor(value_of(self._b, item), torch.int64) for item in items]

    def _import(self, operands: Sequence[Any], build: Callable[[Builder], Any]) -> _Function:
        """Import a function into a new graph, and undo its writes to the outer `operands`."""
        b, inner = self._b, Builder(Graph(), origin=self._b.origin)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        # A view caches its value for later code, so a stale one is refreshed outside.
        for tensor in tensors:
            tensor.read(b)
        before = {tensor.root: tensor.root.read(b) for tensor in tensors}
        counts = {root: root.writes for root in before}
        results = [value_of(inner, result) for result in build(inner)]
        writes = {root: root.read(b) for root in before if root.writes != counts[root]}
        for root in writes:
            root.write(b, before[root])
        return _Function(inner, results, writes)

    def _call_step(
        self, b: Builder, body: fx.GraphModule, inputs: Sequence[Value], others: Sequence[Any]
    ) -> Sequence[Any]:
        """Import a loop's function, on its graph's `inputs` and then on outer operands."""
        fakes = (node.meta.get("val") for node in body.graph.find_nodes(op="placeholder"))
        own = [_wrap(value, fake) for value, fake in zip(inputs, fakes, strict=False)]
        results = self._run(b.graph, body, [*own, *others])
        if any(isinstance(each, Tensor) and each.writes for each in own):
            raise UnsupportedError(
                f"The function of `{b.origin.op}` writes in place to one of its arguments.\n"
                f"  {b.origin}\n  Write to a `clone()` of it, and return that."
            )
        return results

    def _loop_body(
        self,
        step: Callable[[Builder, Sequence[Value]], Sequence[Any]],
        carried: Sequence[Value],
        xs: Sequence[Value],
        others: Sequence[Any],
    ) -> tuple[Graph, list[Value], list[Tensor]]:
        """Return a loop's closed body, its operands, and the outer roots that it carries last."""
        rows = [x.type.with_shape(x.shape[1:]) for x in xs]
        graph, outer, written = self._closed_step(step, carried, rows, others, [])
        if written:
            # The step has read those roots as invariant, so it is imported again to carry them.
            graph, outer, _ = self._closed_step(step, carried, rows, others, written)
        count, subject = len(carried), f"The steps of `{self._b.origin.op}`"
        self._require_same_shapes(carried, graph.outputs[:count], subject)
        return graph, [*carried, *self._values(written), *xs, *outer], written

    def _closed_step(
        self,
        step: Callable[[Builder, Sequence[Value]], Sequence[Any]],
        carried: Sequence[Value],
        rows: Sequence[TensorType],
        others: Sequence[Any],
        roots: Sequence[Tensor],
    ) -> tuple[Graph, list[Value], list[Tensor]]:
        """Import a step that carries `roots` too. Return it, what it reads, and what it writes."""
        own, slices = [Value(x.type) for x in carried], [Value(type) for type in rows]
        held = {root: Value(root.read(self._b).type) for root in roots}

        def build(b: Builder) -> Sequence[Any]:
            for root, value in held.items():
                root.write(b, value)
            return step(b, [*own, *slices])

        function = self._import(others, build)
        b, count = function.b, len(carried)
        results = [b.tensor(result, torch.int64) for result in function.results]
        b.graph.inputs = [*own, *held.values(), *slices]
        new_values = [function.writes[root] for root in roots]
        b.graph.set_results([*results[:count], *new_values, *results[count:]])
        return b.graph, _closed(b.graph), list(function.writes)

    def _loop_results(
        self, results: Sequence[Value], count: int, written: Sequence[Tensor]
    ) -> list[Any]:
        """Store the final values of the `written` roots, which follow `count` carried ones."""
        for root, value in zip(written, results[count:], strict=False):
            root.write(self._b, value)
        values = [*results[:count], *results[count + len(written) :]]
        # A `while_loop` also carries its condition, of which the model knows nothing.
        fakes = [None] * (len(values) - len(self._fakes)) + list(self._fakes)
        return list(map(_wrap, values, fakes))

    def _require_same_shapes(
        self, first: Sequence[Value], second: Sequence[Value], subject: str
    ) -> None:
        for x, y in zip(first, second, strict=True):
            if not types_agree(x.type, y.type):
                raise UnsupportedError(
                    f"{subject} give different shapes: {x.type.with_ranges()} and "
                    f"{y.type.with_ranges()}.\n  {self._b.origin}\n  Pad them to one shape."
                )


IMPORTERS: dict[str, Callable[..., list[Any]]] = {
    "cond": ControlFlowImporter.cond,
    "while_loop": ControlFlowImporter.while_loop,
    "scan": ControlFlowImporter.scan,
    "map_impl": ControlFlowImporter.map_impl,
}
"""The method that imports each of torch's higher-order operators, by the operator's name."""


def _closed(*graphs: Graph) -> list[Value]:
    """Close the graphs, and return the outer values that they read."""
    outer = close(*graphs)
    # Any earlier, this would also erase the outer nodes that have no other reader yet.
    for graph in graphs:
        graph.erase_unused()
        _refuse_own_sizes_in_results(graph)
    return outer


def _refuse_own_sizes_in_results(graph: Graph) -> None:
    """Raise if a result has a size that is defined inside the graph, and so unknown outside."""
    own = size_definitions(graph)
    for y in graph.outputs:
        if y.producer and not own.keys().isdisjoint(data_sizes_in(y.type)):
            raise UnsupportedError(
                "A branch or a loop returns a tensor whose size it has taken from data.\n"
                f"  {y.producer.origin}\n  Return the mask or the count, and select afterwards."
            )


def _bounds_of_unequal_axes(first: Any, second: Any, fake: Any) -> dict[int, int]:
    """Return the largest size of each axis on which two branches' results differ.

    Both branches pad their result to that, and return its real size too.
    """
    if not isinstance(fake, torch.Tensor):
        return {}
    bounds = {
        axis: max(map(dims.upper, sizes))
        for axis, sizes in enumerate(zip(first.shape, second.shape, strict=True))
        if sizes[0] != sizes[1] and free_unbacked_symbols(fake.shape[axis])
    }
    return {axis: bound for axis, bound in bounds.items() if bound < dims.UNBOUNDED}


def _padded(b: Builder, result: Any, bounds: Mapping[int, int]) -> Value:
    """Return a branch's tensor with some axes padded to their bounds, or its number as a tensor."""
    value = b.tensor(result, torch.int64)
    padding: Any = [(0, bounds.get(axis, size) - size) for axis, size in enumerate(value.shape)]
    return b.pad(value, padding)


def _predicate(b: Builder, truth: Any) -> Value:
    return b.reshape(as_boolean(b, truth), ())


def _wrap(value: Value, fake: Any) -> Tensor | Scalar:
    """Return a value as a tensor of the exported graph, or as the number that it holds."""
    return (
        Tensor(value, fake) if isinstance(fake, torch.Tensor) else Scalar.from_tensor(fake, value)
    )


def _same_number(number: Any, fake: Any) -> Any:
    """Return a number or a size that both branches give."""
    return number if isinstance(fake, int | None) else Scalar(fake, lambda _: number)
