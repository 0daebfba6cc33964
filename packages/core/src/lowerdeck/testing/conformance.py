"""The conformance kit: a pytest class that tests any target."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from lowerdeck import plugins
from lowerdeck.backend import LoweringTable, SupportRule
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import dtype_name
from lowerdeck.ir.op import REGISTRY
from lowerdeck.testing.cases import Case, choose_cases, operators_to_test, rules_of
from lowerdeck.testing.coverage import Outcome, format_coverage
from lowerdeck.testing.every_pass import (
    PassByPassCheck,
    check_random_control_flow,
    check_random_graph,
)
from lowerdeck.testing.random_models import FAMILIES
from lowerdeck.testing.refusals import Refusal, assert_declared_by_target, assert_listed
from lowerdeck.testing.selections import SELECTIONS, check_selection

_FLOAT = "float32"
# A scheme without calibrated activations changes only these operators.
_WITH_WEIGHTS = ("conv", "conv_transpose", "gru", "linear", "lstm", "matmul", "rnn", "take")


class Conformance:
    """The tests that every target must pass. Subclass it in a test module, and name a target:

        class TestAcme(Conformance):
            target = "acme"
            operators = {"float32": "add mul tanh"}
            refusals = [Refusal("tensors are float32", "add mul")]

    The kit compiles each operator of the IR, in cases that keep and that break the target's
    support rules, and compiles random models. It does so in float32 and in each scheme that the
    target declares. A case that the rules accept must run on the target. Whatever compiles must
    match PyTorch, after each pass and as a saved file. Every refusal must be an expected one.
    """

    target: ClassVar[str]
    """The name of the target."""
    operators: ClassVar[Mapping[str, str] | None] = None
    """For `float32` and each scheme, exactly the operators that the target covers, between spaces.

    An operator is covered if its plainest case runs with no fallback, and under a scheme, is
    quantized. Without this list, each operator that the target has a lowering for must run.
    """
    refusals: ClassVar[Sequence[Refusal] | None] = None
    """Exactly the refusals to expect. One that no longer happens fails too.

    Without this list, a refusal must quote a support rule or name an operator that the target
    lacks.
    """
    quantize: ClassVar[str | None] = None
    """The one scheme to test, or `float32`. By default the kit tests float32 and every scheme."""
    runs_floats: ClassVar[bool] = True
    """Set this to False for a target that takes only quantized models."""
    options: ClassVar[Mapping[str, Any]] = {}
    """The target's options, as `compile` takes them."""
    cases: ClassVar[int] = 2
    """The number of plain cases for each operator. The kit adds cases for types and rules."""
    random_graphs: ClassVar[int] = 5
    """The number of random models of each family."""
    takes_data_sizes: ClassVar[bool] = False
    """Whether sizes that depend on data must compile. If not, a support rule may refuse them."""
    takes_loops: ClassVar[bool] = False
    """Whether every random graph with branches and loops must compile. If not, one may be refused
    for an operator that the target lacks, or by a support rule.
    """
    seed: ClassVar[int] = 0
    """The seed from which the cases and the random models are drawn."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        schemes = self._schemes()
        if "operator" in metafunc.fixturenames:
            pairs = [(scheme, name) for scheme in schemes for name in self._operators(scheme)]
            metafunc.parametrize(("scheme", "operator"), pairs)
        elif "scheme" in metafunc.fixturenames:
            metafunc.parametrize("scheme", schemes)
        if "selection" in metafunc.fixturenames:
            metafunc.parametrize("selection", SELECTIONS)
        if "nesting" in metafunc.fixturenames:
            metafunc.parametrize("nesting", range(self.seed, self.seed + self.random_graphs))
        if "graph" in metafunc.fixturenames:
            metafunc.parametrize("graph", self._graphs())

    def test_operator(self, scheme: str, operator: str) -> None:
        """Each case of an operator matches PyTorch, or is refused as expected."""
        outcomes = self._outcomes(scheme, operator)
        assert outcomes, f"The kit drew no valid case for `{operator}`."
        self._assert_expected(scheme, operator, [each.refusal for each in outcomes if each.refusal])

    def test_random_graph(self, scheme: str, graph: str) -> None:
        """A random model matches PyTorch, or is refused as expected."""
        family, seed = graph.split("-")
        quantize, refusals = None if scheme == _FLOAT else scheme, []
        try:
            check_random_graph(int(seed), self.target, quantize, self.options, family=family)
        except UnsupportedError as refusal:
            refusals.append(refusal)
        self._assert_expected(scheme, graph, refusals)

    def test_selection(self, selection: str) -> None:
        """A model that selects no row, one or all matches PyTorch, or a rule refuses it."""
        scheme = self._schemes()[0]
        try:
            check_selection(
                selection, self.target, None if scheme == _FLOAT else scheme, self.options
            )
        except UnsupportedError as refusal:
            if self.takes_data_sizes:
                raise
            assert_declared_by_target([refusal], self.target, self._lowerings())

    def test_control_flow(self, nesting: int) -> None:
        """A random graph of nested branches and loops gives the right results, or is refused."""
        schemes = self._schemes()
        scheme = schemes[nesting % len(schemes)]
        try:
            check_random_control_flow(
                nesting, self.target, None if scheme == _FLOAT else scheme, self.options
            )
        except UnsupportedError as refusal:
            if self.takes_loops:
                raise
            assert_declared_by_target([refusal], self.target, self._lowerings())

    def test_coverage(self, scheme: str, capsys: Any) -> None:
        """The target covers the operators that it should. This also prints the coverage table."""
        outcomes = {name: self._outcomes(scheme, name) for name in self._operators(scheme)}
        rules = {name: self._rules(name) for name in outcomes}
        with capsys.disabled():
            print(f"\n{format_coverage(self.target, scheme, outcomes, rules)}")
        if self.operators is None:
            _assert_lowerings_ran(outcomes)
            return
        covered = {name for name, (plainest, *_) in outcomes.items() if plainest.is_covered}
        listed = set(self.operators.get(scheme, "").split())
        assert covered == listed, (
            f"In {scheme}, {self.target} no longer covers {sorted(listed - covered)}, and "
            f"`operators` lacks {sorted(covered - listed)}. It covers: {' '.join(sorted(covered))}"
        )

    def test_lists_name_only_what_is_tested(self) -> None:
        """A misspelt or stale name in `operators` or `refusals` cannot pass unnoticed."""
        schemes = [_FLOAT, *(each.name for each in plugins.find_target(self.target).schemes)]
        known = {*schemes, *operators_to_test(self._lowerings(), self.seed), *self._graphs()}
        named = set(self.operators or ())
        for refusal in self.refusals or ():
            named.update(refusal.names.split(), refusal.schemes.split())
        assert named <= known, f"The kit tests nothing by these names: {sorted(named - known)}."

    @classmethod
    def _lowerings(cls) -> LoweringTable:
        return plugins.lowerings(plugins.find_target(cls.target))

    @classmethod
    def _rules(cls, operator: str) -> list[SupportRule]:
        return rules_of(REGISTRY[operator], plugins.find_target(cls.target), cls._lowerings())

    @classmethod
    def _schemes(cls) -> list[str]:
        if cls.quantize:
            return [cls.quantize]
        declared = [scheme.name for scheme in plugins.find_target(cls.target).schemes]
        return [_FLOAT, *declared] if cls.runs_floats else declared

    @classmethod
    def _integer_type(cls, scheme: str) -> Any:
        """Return the name of a scheme's activation type, or None if its activations are float."""
        types = {each.name: each.activations for each in plugins.find_target(cls.target).schemes}
        return dtype_name(dtype) if (dtype := types.get(scheme)) else None

    @classmethod
    def _operators(cls, scheme: str) -> list[str]:
        if scheme == _FLOAT or cls._integer_type(scheme):
            return operators_to_test(cls._lowerings(), cls.seed)
        return list(_WITH_WEIGHTS)

    @classmethod
    def _graphs(cls) -> list[str]:
        seeds = range(cls.seed, cls.seed + cls.random_graphs)
        return [f"{family}-{seed}" for family in FAMILIES for seed in seeds]

    @classmethod
    @functools.cache
    def _cases(cls, operator: str) -> list[Case]:
        return choose_cases(REGISTRY[operator], cls._rules(operator), cls.cases, cls.seed)

    @classmethod
    def _outcomes(cls, scheme: str, operator: str) -> list[Outcome]:
        """Return the outcomes of an operator's cases in a scheme, the plainest case first."""
        # A case without floats is the same in all schemes, so they share the first one's outcome.
        shared = scheme if scheme == _FLOAT else next(x for x in cls._schemes() if x != _FLOAT)
        return [
            cls._outcome(scheme if case.has_floats else shared, operator, index)
            for index, case in enumerate(cls._cases(operator))
        ]

    @classmethod
    @functools.cache
    def _outcome(cls, scheme: str, operator: str, index: int) -> Outcome:
        case = cls._cases(operator)[index]
        # Between float inputs and outputs, a target may rightly leave a lone operator in float. So
        # the plainest case has integer ones, and the others have the target's default.
        io = cls._integer_type(scheme) if index == 0 else None
        try:
            return cls._run(case, None if scheme == _FLOAT else scheme, io)
        except Exception as error:
            error.add_note(f"The case, in {scheme} with io={io}:\n{case}")
            raise

    @classmethod
    def _run(cls, case: Case, scheme: str | None, io: Any) -> Outcome:
        lowerings, node = cls._lowerings(), case.node()
        is_accepted = lowerings.find(node) is not None
        # The general rules bind a file's inputs and outputs, even if this operator is exempt from
        # them. And rules that accept a float node promise nothing for its quantized counterpart.
        must_run = (
            is_accepted
            and not any(rule.check(node) for rule in lowerings.general_rules)
            and not (scheme and case.has_floats)
        )
        check = PassByPassCheck([case.inputs], [*case.expected(), *case.inputs], scheme, io)
        try:
            report = check.run(case.module, plugins.find_target(cls.target), cls.options)
        except UnsupportedError as refusal:
            if must_run:
                raise AssertionError("The support rules accept this case.") from refusal
            refusal.add_note(f"The case:\n{case}")
            return Outcome(case, is_accepted, refusal=refusal.with_traceback(None))
        assert not (must_run and report.fallbacks), f"The rules accept this case, but:\n{report}"
        assert all(entry.reasons for entry in report.fallbacks), "A fallback gives no reason."
        return Outcome(case, is_accepted, report)

    def _assert_expected(self, scheme: str, name: str, errors: Sequence[UnsupportedError]) -> None:
        if self.refusals is None:
            assert_declared_by_target(errors, self.target, self._lowerings())
        else:
            assert_listed(errors, [each for each in self.refusals if each.covers(scheme, name)])


def _assert_lowerings_ran(outcomes: Mapping[str, Sequence[Outcome]]) -> None:
    """Assert that each operator ran on the target, if a lowering accepts one of its cases."""
    lowered = {name for name, own in outcomes.items() if any(each.is_accepted for each in own)}
    ran = {name for name, own in outcomes.items() if any(each.ran_on_target for each in own)}
    assert ran, "No operator ran on the target."
    assert lowered <= ran, f"These have lowerings, but never ran: {sorted(lowered - ran)}."
