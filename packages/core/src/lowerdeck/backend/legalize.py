"""The legalizer, which decomposes the nodes that a target refuses into nodes that it accepts."""

import math
from collections.abc import Sequence

from lowerdeck.backend.policy import Policy, Route
from lowerdeck.backend.target import Compilation
from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops
from lowerdeck.ir.graph import HOLD
from lowerdeck.ir.op import Attrs
from lowerdeck.passes import Rewrite, apply_rewrites
from lowerdeck.passes.decompositions import DECOMPOSITIONS
from lowerdeck.passes.decompositions.fourier import fourier_by_linear
from lowerdeck.passes.rewriting import as_values, discard_unused, index_by_root, replace_node


def expand_transforms(compilation: Compilation) -> None:
    """Write Fourier transforms as linear layers, unless the target has its own way to run them.

    This comes ahead of `simplify`, so that those layers are optimized and quantized as any others.
    """
    has_own = any(each.applies_to(ops.fourier) for each in compilation.target.decompositions)
    if has_own or ops.fourier in compilation.lowerings.by_op:
        return
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [fourier_by_linear])


def decompose(compilation: Compilation) -> None:
    """Legalize before quantization, except for the nodes that take `Route.REWRITE` after it."""
    legalize(compilation, compilation.scheme.policy if compilation.scheme else None)


def legalize(compilation: Compilation, policy: Policy | None = None) -> None:
    """Decompose each refused node, if its parts leave less work off the target than it does.

    `policy` is given if quantization is still to come.
    """
    for method in compilation.module.methods.values():
        _Legalizer(compilation, method.graph, policy).run()


class _Legalizer:
    def __init__(self, compilation: Compilation, graph: Graph, policy: Policy | None) -> None:
        self._compilation, self._graph, self._policy = compilation, graph, policy
        self._lowerings, self._fallback = compilation.lowerings, compilation.target.fallback
        self._decompositions = index_by_root(
            [
                each
                for each in (*compilation.target.decompositions, *DECOMPOSITIONS)
                if not (policy and each.needs_floats)
            ]
        )

    def run(self) -> float:
        """Legalize the graph, and return the cost of what stays off the target."""
        graph = self._graph
        original = set(graph)
        cost = sum(self.visit(node, ()) for node in graph)
        # Some rules look at a node's users, which a new node has only once it is in the graph.
        for node in graph:
            if node not in original and not self.can_run(node):
                self.visit(node, ())
        graph.erase_unused()
        return cost

    def can_run(self, node: Node) -> bool:
        """Return whether the target or its fallback accepts the node as it is."""
        fallback = self._fallback
        return bool(self._lowerings.find(node) or (fallback and fallback.kernels.find(node)))

    def visit(self, node: Node, enclosing: Sequence[Rewrite]) -> float:
        """Legalize a node, and return the cost of what stays off the target.

        The cost is infinite if neither the target nor its fallback can run some part.
        """
        if Trait.CONTROL_FLOW in node.op.traits:
            return self._visit_control_flow(node)
        for nested in node.subgraphs:
            _Legalizer(self._compilation, nested, self._policy).run()
        stays_whole = self._policy and self._policy.route(node) is Route.REWRITE
        if stays_whole or self._lowerings.find(node):
            return 0.0
        fallback = self._fallback
        cost = fallback.cost(node) if fallback and fallback.kernels.find(node) else math.inf
        for decomposition in self._decompositions(node.op) if cost else ():
            # No decomposition applies to its own parts, which bounds the recursion.
            if decomposition not in enclosing:
                parts_cost = self._try(decomposition, node, cost, (*enclosing, decomposition))
                if parts_cost < cost:
                    return parts_cost
        return cost

    def _visit_control_flow(self, node: Node) -> float:
        """Legalize the graphs of a branch or a loop, and decompose it if the target refuses it.

        The parts are kept at any cost, so that an error names only the operators that are at fault.
        """
        graphs = (_Legalizer(self._compilation, each, self._policy) for each in node.subgraphs)
        cost = sum(each.run() for each in graphs)
        if self.can_run(node):
            return cost * max(ops.most_runs(node), 1)
        for decomposition in self._decompositions(node.op):
            b, last_before = Builder(self._graph, node), node.previous
            b.inherit(node, as_part=True)
            values, parts = as_values(decomposition.function(b, node)), []
            while (last_before := last_before.next) is not node:
                parts.append(last_before)
            if values:
                replace_node(self._graph, node, values, decomposition.name)
                discard_unused(self._graph, parts)
                return sum(self.visit(part, ()) for part in parts if not part.is_erased)
            for part in reversed(parts):
                self._graph.erase(part)
        return math.inf

    def _try(
        self, decomposition: Rewrite, node: Node, to_beat: float, enclosing: Sequence[Rewrite]
    ) -> float:
        """Decompose a node and legalize its parts. Keep them if they cost less than `to_beat`."""
        b = Builder(self._graph, node)
        b.inherit(node, as_part=True)
        values: Sequence[Value] = as_values(decomposition.function(b, node))
        if any(old.quant != new.quant for old, new in zip(node.outputs, values, strict=False)):
            # A decomposition that was written for floats has no scales for its parts.
            values = ()
        # The parts are rewritten in turn, and this node tracks what becomes of their results.
        results = Node(HOLD, values, Attrs({}), ())
        self._graph.insert(results, node)
        discard_unused(self._graph, b.created)
        cost = 0.0 if values else math.inf
        for part in b.created:
            if cost < to_beat and not part.is_erased:
                cost += self.visit(part, enclosing)
        if cost < to_beat:
            replace_node(self._graph, node, results.inputs, decomposition.name)
        self._graph.erase_if_unused(results)
        return cost
