"""The conformance kit: a pytest class that tests any target."""

import functools
import unittest
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tabulate import tabulate

from lowerdeck import plugins
from lowerdeck.backend import LoweringTable, SupportRule
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir.op import REGISTRY
from lowerdeck.testing.cases import Case, broken_rules, choose_cases, rules_of
from lowerdeck.testing.forms import sampler_of
from lowerdeck.testing.random_models import FAMILIES
from lowerdeck.testing.trials import Trial, check_random_graph

_OUTCOMES = ("accepted", "rewritten", "fell back", "refused")


@dataclass
class _Coverage:
    outcomes: Counter[str] = field(default_factory=Counter)
    broken: set[SupportRule] = field(default_factory=set)


class Conformance:
    """Subclass it in a test module, and name a target:

        class TestAcme(Conformance):
            target = "acme"

    Each operator of the IR is tried in forms that keep and that break the target's support rules.
    What the rules accept must run on the target, and whatever compiles must match PyTorch, after
    each pass and as a file. Anything else must be refused with an `UnsupportedError`.
    """

    target: ClassVar[str]
    quantize: ClassVar[str | None] = None
    """A scheme, which is calibrated on each case's own inputs."""
    options: ClassVar[Mapping[str, Any]] = {}
    cases: ClassVar[int] = 2
    """Everyday cases for each operator. Those for element types and for rules come on top."""
    random_graphs: ClassVar[int] = 5
    """Of each family of `random_model`."""
    seed: ClassVar[int] = 0

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "operator" in metafunc.fixturenames:
            metafunc.parametrize("operator", self._operators())
        if "graph_seed" in metafunc.fixturenames:
            metafunc.parametrize("graph_seed", range(self.seed, self.seed + self.random_graphs))
            metafunc.parametrize("family", FAMILIES)

    def test_operator(self, operator: str) -> None:
        if not self._cover(operator).outcomes:
            raise unittest.SkipTest(f"The kit cannot draw operands for `{operator}`.")

    def test_random_graph(self, graph_seed: int, family: str) -> None:
        try:
            check_random_graph(graph_seed, self.target, self.quantize, self.options, family=family)
        except UnsupportedError as refusal:
            raise unittest.SkipTest(f"Refused: {str(refusal).splitlines()[0]}") from None

    def test_coverage(self, capsys: Any) -> None:
        coverage = {name: self._cover(name) for name in self._operators()}
        with capsys.disabled():
            print(f"\n{self._format(coverage)}")
        assert any(
            each.outcomes["accepted"] or each.outcomes["rewritten"] for each in coverage.values()
        ), f"Nothing ran on {self.target}."

    @classmethod
    def _operators(cls) -> list[str]:
        # Plugins define their own operators when they are asked for lowerings.
        plugins.lowerings(plugins.find_target(cls.target))
        return sorted(name for name, op in REGISTRY.items() if sampler_of(op))

    @classmethod
    @functools.cache
    def _cover(cls, operator: str) -> _Coverage:
        coverage, lowerings = _Coverage(), plugins.lowerings(plugins.find_target(cls.target))
        for case in choose_cases(REGISTRY[operator], lowerings, cls.cases, cls.seed):
            try:
                coverage.outcomes[cls._try(case, lowerings)] += 1
            except Exception as error:
                error.add_note(f"The case:\n{case}")
                raise
            coverage.broken |= broken_rules(case, lowerings)
        return coverage

    @classmethod
    def _try(cls, case: Case, lowerings: LoweringTable) -> str:
        trial, node = (
            Trial([case.inputs], [*case.expected(), *case.inputs], cls.quantize),
            case.node(),
        )
        is_accepted = lowerings.find(node) is not None
        # A file's own inputs and outputs may be bound by rules that this operator is exempt from,
        # and rules that were asked about a float node promise nothing for its quantized twin.
        is_promised = (
            is_accepted
            and not any(rule.check(node) for rule in lowerings.general_rules)
            and not (
                cls.quantize
                and any(x.dtype.is_floating_point for x in (*node.inputs, *node.outputs))
            )
        )
        try:
            report = trial.run(case.module, plugins.find_target(cls.target), cls.options)
        except UnsupportedError as refusal:
            if is_promised:
                raise AssertionError("The support rules accept this case.") from refusal
            return "refused"
        if report.fallbacks:
            assert not is_promised, f"The rules accept this case, and yet:\n{report}"
            assert all(entry.reasons for entry in report.fallbacks)
            return "fell back"
        return "accepted" if is_accepted else "rewritten"

    def _format(self, coverage: Mapping[str, _Coverage]) -> str:
        rows = [
            (name, *(each.outcomes[outcome] or "" for outcome in _OUTCOMES))
            for name, each in coverage.items()
        ]
        ran = sum(bool(accepted or rewritten) for _, accepted, rewritten, *_ in rows)
        lowerings = plugins.lowerings(plugins.find_target(self.target))
        rules = {rule for name in coverage for rule in rules_of(REGISTRY[name], lowerings)}
        unbroken = rules.difference(*(each.broken for each in coverage.values()))
        return "\n".join(
            [
                tabulate(rows, ["operator", *_OUTCOMES], "plain"),
                f"Coverage of {self.target} in {self.quantize or 'float32'}: {ran} of {len(rows)} "
                f"operators ran on it, and cases broke {len(rules) - len(unbroken)} of "
                f"{len(rules)} support rules.",
                *sorted(f"  Needs a test of your own: {rule.requirement}" for rule in unbroken),
            ]
        )
