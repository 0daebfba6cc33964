"""Rewrites, and the worklist driver that applies them until none matches."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import Builder, Graph, Node, Op, Trait, Value
from lowerdeck.ir.checker import types_agree

Replacement = Value | Sequence[Value] | None
"""What a rewrite returns: a value for each result of the node, or None to leave the node alone."""
RewriteFunction = Callable[[Builder, Node], Replacement]

_MOST_REWRITES_PER_NODE = 1000


@dataclass(frozen=True)
class Rewrite:
    """A function that builds what should replace a node's results, or returns None to decline."""

    roots: tuple[Op | Trait, ...]
    """The operators whose nodes it is tried on, or traits of such operators."""
    function: RewriteFunction
    needs_floats: bool = False
    """Whether the rewrite is valid only in float, so that it is tried only after quantization."""
    is_for: Callable[[Node], bool] = lambda node: True
    """Says which nodes it is meant for, where a root such as `aten` covers many operators."""

    @property
    def name(self) -> str:
        """The name of the function."""
        return self.function.__name__

    @property
    def summary(self) -> str:
        """The first paragraph of the function's docstring, which operator pages show."""
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    def applies_to(self, op: Op) -> bool:
        """Return whether the rewrite is tried on nodes of this operator."""
        return any(
            root is op or (isinstance(root, Trait) and root in op.traits) for root in self.roots
        )


def rewrite(*roots: Op | Trait) -> Callable[[RewriteFunction], Rewrite]:
    """Declare a rewrite for some operators, or for all that have a trait."""
    return lambda function: Rewrite(roots, function)


def only_in_float(each: Rewrite) -> Rewrite:
    """Restrict a decomposition to nodes that quantization has left in float."""
    return replace(each, needs_floats=True)


def rewrites_in(*modules: ModuleType) -> list[Rewrite]:
    """Return the rewrites that Python modules define, in the order of their definitions."""
    return [
        item for module in modules for item in vars(module).values() if isinstance(item, Rewrite)
    ]


def index_by_root(rewrites: Sequence[Rewrite]) -> Callable[[Op], list[Rewrite]]:
    """Return a function that lists, in order, the rewrites that are tried on an operator."""
    return functools.cache(lambda op: [each for each in rewrites if each.applies_to(op)])


def as_values(replacement: Replacement) -> Sequence[Value]:
    return [replacement] if isinstance(replacement, Value) else replacement or ()


def replace_node(graph: Graph, node: Node, values: Sequence[Value], by: str) -> None:
    """Make a node's users read `values`, and erase it."""
    for old, new in zip(node.outputs, values, strict=True):
        if not types_agree(old.type, new.type):
            raise InvalidGraphError(f"`{by}` turned {old.type} into {new.type}, at {node.origin}")
        graph.replace_uses(old, new)
    if not any(value.users for value in node.outputs):
        graph.erase(node)


def discard_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    for node in nodes:
        graph.erase_if_unused(node)


def apply_rewrites(graph: Graph, rewrites: Sequence[Rewrite]) -> int:
    """Rewrite until nothing matches, and return how many rewrites that took.

    After a change only its neighbours are visited again, so the time is linear in the changes.
    """
    by_root = index_by_root(rewrites)
    pending = deque(graph)
    queued = set(pending)
    budget = _MOST_REWRITES_PER_NODE * len(pending)
    applied = 0
    while pending:
        node = pending.popleft()
        queued.discard(node)
        for each in () if node.is_erased else by_root(node.op):
            b = Builder.at(graph, node)
            if values := as_values(each.function(b, node)):
                affected = [*b.created, *(user for value in node.outputs for user in value.users)]
                operands = node.inputs
                replace_node(graph, node, values, each.name)
                discard_unused(graph, b.created)
                # Rewrites that need sole use of an operand may match now.
                affected += [user for value in operands if (user := value.only_user)]
                fresh = [
                    n for n in dict.fromkeys(affected) if n not in queued and n is not graph.end
                ]
                pending.extendleft(reversed(fresh))
                queued.update(fresh)
                applied += 1
                if applied > budget:
                    raise InvalidGraphError(
                        f"The rewrites never settle; the last was `{each.name}`."
                    )
                break
            if b.created:
                discard_unused(graph, b.created)
    return applied
