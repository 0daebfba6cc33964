"""Support rules and lowerings. One rule is the check, the diagnostic and the manual's line."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck.ir import Node, Op

Emit = Callable[[Any, Node], None]


@dataclass(frozen=True)
class SupportRule:
    requirement: str
    """One sentence that is true of every node that passes."""
    check: Callable[[Node], str | None]
    """Says what is amiss, with the offending value, or returns None."""

    def refusal(self, node: Node) -> str | None:
        """Completes "The target requires that", or is None if the node passes."""
        problem = self.check(node)
        clause = self.requirement[0].lower() + self.requirement[1:].removesuffix(".")
        return problem and f"{clause}, but {problem}."


def support_rule(check: Callable[[Node], str | None]) -> SupportRule:
    """Declare a rule. The first paragraph of the function's docstring is its requirement."""
    return SupportRule(" ".join((inspect.getdoc(check) or "").split("\n\n")[0].split()), check)


@dataclass(frozen=True)
class Lowering:
    """How to emit some operators, and when that is allowed."""

    ops: tuple[Op, ...]
    emit: Emit
    """Takes the serializer's emitter and the node."""
    rules: Sequence[SupportRule] = ()
    exempt_from: Sequence[SupportRule] = ()
    """General rules that do not bind these operators."""
    note: str = ""
    """For the operator page."""


def lowering(
    *ops: Op,
    rules: Sequence[SupportRule] = (),
    exempt_from: Sequence[SupportRule] = (),
    note: str = "",
) -> Callable[[Emit], Lowering]:
    return lambda emit: Lowering(ops, emit, rules, exempt_from, note)


def lowerings_in(*modules: object) -> list[Lowering]:
    """The lowerings of Python modules, in the order of their definitions."""
    return [
        item for module in modules for item in vars(module).values() if isinstance(item, Lowering)
    ]


class LoweringTable:
    """What one executor, a target or a runtime's kernels, can run."""

    def __init__(
        self, general_rules: Sequence[SupportRule] = (), lowerings: Iterable[Lowering] = ()
    ) -> None:
        self.general_rules = general_rules
        self.by_op: dict[Op, list[Lowering]] = {}
        for entry in lowerings:
            for op in entry.ops:
                self.by_op.setdefault(op, []).append(entry)

    def find(self, node: Node) -> Lowering | None:
        """The first lowering whose rules the node keeps. A loop's body must be accepted whole."""
        for entry in self.by_op.get(node.op, ()):
            if not any(rule.check(node) for rule in self._rules(entry)):
                return entry if all(map(self.find, node.body or ())) else None
        return None

    def refusals(self, node: Node) -> list[str]:
        """Every rule that the node breaks, with how, for the lowering that it comes nearest."""
        choices = [self._rules(entry) for entry in self.by_op.get(node.op, ())]
        broken = (
            [text for rule in rules if (text := rule.refusal(node))]
            for rules in choices or [list(self.general_rules)]
        )
        return min(broken, key=len)

    def emit(self, emitter: Any, node: Node) -> None:
        entry = self.find(node)
        assert entry, f"{node} was not legalized"
        entry.emit(emitter, node)

    def _rules(self, entry: Lowering) -> list[SupportRule]:
        return [
            *(rule for rule in self.general_rules if rule not in entry.exempt_from),
            *entry.rules,
        ]
