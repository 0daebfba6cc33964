"""Finds the values that a call computes only to discard, as in the branch of a `cond` not taken."""

from collections.abc import Iterable, Mapping

from lowerdeck.ir import Graph, Node, Value, ops


class Branches:
    """The `where` nodes of a graph that choose a whole operand by a single boolean predicate."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._predicate_of = {
            node: predicate for node in graph if (predicate := _single_predicate(node))
        }
        self.predicates = set(self._predicate_of.values())
        self.conditional: set[Value] = set()
        """The values that some outcomes of the predicates discard."""
        if self.predicates:
            self.conditional = {y for node in graph for y in node.outputs} - self.needed({})

    def needed(self, outcomes: Mapping[Value, bool]) -> set[Value]:
        """Return the values that reach a result or a check, given the predicates' outcomes.

        Where an outcome is not given, neither operand of the `where` counts as needed.
        """
        needed = set(self._graph.end.inputs)
        for node in reversed(list(self._graph)):
            if node.has_effect or not needed.isdisjoint(node.outputs):
                needed.update(node.outputs, self._read_by(node, outcomes))
        return needed

    def _read_by(self, node: Node, outcomes: Mapping[Value, bool]) -> Iterable[Value]:
        predicate = self._predicate_of.get(node)
        if predicate is None:
            return node.inputs
        condition, if_true, if_false = node.inputs
        if predicate not in outcomes:
            return [condition]
        return condition, if_true if outcomes[predicate] else if_false


def _single_predicate(node: Node) -> Value | None:
    """Return the one computed boolean by which a `where` chooses, if it has only one."""
    if node.op is not ops.where:
        return None
    condition = node.inputs[0]
    while step := condition.made_by(ops.reshape, ops.broadcast):
        condition = step.inputs[0]
    is_single = all(size == 1 for size in condition.shape)
    return condition if is_single and not condition.is_constant else None
