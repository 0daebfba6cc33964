"""Support rules and lowerings. One rule gives a check, a diagnostic and a line of the manual."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck.ir import Node, Op, Trait

Emit = Callable[[Any, Node], None]


@dataclass(frozen=True)
class SupportRule:
    """A condition that a node must meet for a target to run it."""

    requirement: str
    """One sentence that is true of every node that passes."""
    check: Callable[[Node], str | None]
    """Returns None if a node passes, and else a clause that says what is wrong, with the value."""

    def refusal(self, node: Node) -> str | None:
        """Return the text that follows "The target requires that", or None if the node passes."""
        problem = self.check(node)
        clause = self.requirement[0].lower() + self.requirement[1:].removesuffix(".")
        return problem and f"{clause}, but {problem}."


def support_rule(check: Callable[[Node], str | None]) -> SupportRule:
    """Declare a rule. The first paragraph of the function's docstring is its requirement."""
    return SupportRule(" ".join((inspect.getdoc(check) or "").split("\n\n")[0].split()), check)


@dataclass(frozen=True)
class Lowering:
    """A function that emits some operators, with the rules that a node must meet to use it."""

    ops: tuple[Op, ...]
    emit: Emit
    """Emits one node. Its arguments are the serializer's emitter and the node."""
    rules: Sequence[SupportRule] = ()
    exempt_from: Sequence[SupportRule] = ()
    """The target's general rules that do not apply to these operators."""
    note: str = ""
    """Further text for these operators' rows on the operator page."""


def lowering(
    *ops: Op,
    rules: Sequence[SupportRule] = (),
    exempt_from: Sequence[SupportRule] = (),
    note: str = "",
) -> Callable[[Emit], Lowering]:
    """Return a decorator that makes a function `emit(emitter, node)` a `Lowering` of `ops`."""
    return lambda emit: Lowering(ops, emit, rules, exempt_from, note)


def lowerings_in(*modules: object) -> list[Lowering]:
    """Return the lowerings that Python modules hold, in the order of their definitions."""
    return [
        item for module in modules for item in vars(module).values() if isinstance(item, Lowering)
    ]


class LoweringTable:
    """The lowerings and general rules of a target, or of a runtime's own kernels."""

    def __init__(
        self, general_rules: Sequence[SupportRule] = (), lowerings: Iterable[Lowering] = ()
    ) -> None:
        self.general_rules = general_rules
        self.by_op: dict[Op, list[Lowering]] = {}
        for entry in lowerings:
            for op in entry.ops:
                self.by_op.setdefault(op, []).append(entry)

    def find(self, node: Node) -> Lowering | None:
        """Return the first lowering whose rules the node meets, or None.

        The nodes in a branch or a loop are judged one by one, as any others are. Any other node
        with nested graphs has a lowering only if all of their nodes have one.
        """
        for entry in self.by_op.get(node.op, ()):
            for rule in self._rules(entry):
                if rule.check(node):
                    break
            else:
                if not node.subgraphs or Trait.CONTROL_FLOW in node.op.traits:
                    return entry
                nested = (inner for graph in node.subgraphs for inner in graph)
                return entry if all(map(self.find, nested)) else None
        return None

    def refusals(self, node: Node) -> list[str]:
        """Describe each rule that the node breaks, for the lowering where it breaks the fewest."""
        choices = [self._rules(entry) for entry in self.by_op.get(node.op, ())]
        broken = (
            [text for rule in rules if (text := rule.refusal(node))]
            for rules in choices or [list(self.general_rules)]
        )
        return min(broken, key=len)

    def emit(self, emitter: Any, node: Node) -> None:
        """Emit a node with the first lowering whose rules it meets."""
        entry = self.find(node)
        assert entry, f"{node} was not legalized"
        entry.emit(emitter, node)

    def _rules(self, entry: Lowering) -> list[SupportRule]:
        general = self.general_rules
        if entry.exempt_from:
            general = [rule for rule in general if rule not in entry.exempt_from]
        return [*general, *entry.rules]
