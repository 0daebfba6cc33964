"""Imports `torch.cond` by predication: both branches run, and the predicate selects the results.

Results and in-place writes go through `where`, which also blocks any NaN from the branch that is
not taken. `untaken_branches` then keeps that branch from failing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.aten.untaken_branches import Branch, predicate_branches
from lowerdeck.frontend.symbolic.conditions import as_boolean
from lowerdeck.frontend.symbolic.scalars import Scalar, value_of
from lowerdeck.ir import Builder, Graph, Node, Value
from lowerdeck.ir.checker import types_agree

RunGraph = Callable[[fx.GraphModule, Sequence[Any]], Sequence[Any]]


class CondImporter:
    """Imports the `torch.cond` calls of one graph. `run` imports the body of a branch."""

    def __init__(self, graph: Graph, run: RunGraph) -> None:
        self._graph, self._run = graph, run
        self._branches: list[Branch] = []
        self._enclosing_is_taken: Value | None = None

    def call(
        self,
        b: Builder,
        fakes: Any,
        predicate: Any,
        if_true: fx.GraphModule,
        if_false: fx.GraphModule,
        operands: Sequence[Any],
    ) -> list[Any]:
        """Import one `torch.cond`, with its writes to its operands, and return its results."""
        condition = b.reshape(as_boolean(b, predicate), ())
        if condition.data is not None:
            return list(self._run(if_true if condition.data else if_false, operands))
        true_results, true_writes = self._branch(b, condition, if_true, operands)
        false_results, false_writes = self._branch(b, b.logical_not(condition), if_false, operands)
        for root in true_writes | false_writes:
            unchanged = root.read(b)
            choices = true_writes.get(root, unchanged), false_writes.get(root, unchanged)
            root.write(b, b.where(condition, *choices))
        return [
            _select(b, condition, *choices)
            for choices in zip(true_results, false_results, fakes, strict=True)
        ]

    def finish(self) -> None:
        """Keep each branch from failing when it is not taken. Constants must have their data."""
        predicate_branches(self._graph, self._branches)

    def _branch(
        self, b: Builder, is_taken: Value, body: fx.GraphModule, operands: Sequence[Any]
    ) -> tuple[list[Any], dict[Tensor, Value]]:
        """Import a branch and undo its writes. Return its results and each written root's value."""
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        # A view caches its value for later code, so a stale one is refreshed outside the branch.
        for tensor in tensors:
            tensor.read(b)
        before = {tensor.root: tensor.root.read(b) for tensor in tensors}
        enclosing = self._enclosing_is_taken
        self._enclosing_is_taken = b.logical_and(enclosing, is_taken) if enclosing else is_taken
        last_outside = self._graph.end.previous
        results = [value_of(b, result) for result in self._run(body, operands)]
        self._branches.append(Branch(self._enclosing_is_taken, [*self._nodes_after(last_outside)]))
        self._enclosing_is_taken = enclosing
        written = {root: root.read(b) for root, old in before.items() if root.read(b) is not old}
        for root in written:
            root.write(b, before[root])
        return results, written

    def _nodes_after(self, node: Node) -> Iterator[Node]:
        while (node := node.next) is not self._graph.end:
            yield node


def _select(b: Builder, condition: Value, if_true: Any, if_false: Any, fake: Any) -> Any:
    """Select one result of `torch.cond`, which is a tensor or an integer."""
    if not isinstance(fake, torch.Tensor):
        if if_true == if_false and not isinstance(if_true, Value):
            return if_true if isinstance(fake, int | None) else Scalar(fake, lambda _: if_true)
        choices = (b.tensor(number, torch.int64) for number in (if_true, if_false))
        return Scalar.from_tensor(fake, b.where(condition, *choices))
    if not types_agree(if_true.type, if_false.type):
        raise UnsupportedError(
            f"The branches of `torch.cond` give different shapes.\n  {b.origin}\n"
            "  Pad them to one shape."
        )
    return Tensor(b.where(condition, if_true, if_false), fake)
