"""What became of each conformance case, and the table that sums that up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from lowerdeck.backend import SupportRule
from lowerdeck.errors import UnsupportedError
from lowerdeck.report import Report
from lowerdeck.testing.cases import Case

_COLUMNS = ("accepted", "rewritten", "fell back", "refused")


@dataclass(frozen=True)
class Outcome:
    """The result of one case: the report of a file that matched PyTorch, or a refusal."""

    case: Case
    is_accepted: bool
    """Whether a lowering accepts the case as it is, with no rewrite."""
    report: Report | None = None
    refusal: UnsupportedError | None = None

    @property
    def ran_on_target(self) -> bool:
        """Whether the case compiled, and left nothing to a fallback."""
        return self.report is not None and not self.report.fallbacks

    @property
    def is_covered(self) -> bool:
        """Whether the case ran on the target, and was quantized if a scheme applied to it."""
        summary = self.report.quantization if self.report and self.case.has_floats else None
        return self.ran_on_target and (summary is None or bool(set(summary.operators) - {"float"}))

    @property
    def column(self) -> str:
        """The column of the coverage table that counts this outcome."""
        if self.ran_on_target:
            return "accepted" if self.is_accepted else "rewritten"
        return "refused" if self.refusal else "fell back"


def format_coverage(
    target: str,
    scheme: str,
    outcomes: Mapping[str, Sequence[Outcome]],
    rules_by_operator: Mapping[str, Sequence[SupportRule]],
) -> str:
    """Return the counts of each operator's outcomes, and the support rules that no case broke."""
    counts = {name: Counter(each.column for each in own) for name, own in outcomes.items()}
    rows = [(name, *(own[column] or "" for column in _COLUMNS)) for name, own in counts.items()]
    ran = sum(any(each.ran_on_target for each in own) for own in outcomes.values())
    rules = {rule for own in rules_by_operator.values() for rule in own}
    unbroken = rules.difference(
        *(each.case.broken(rules_by_operator[name]) for name in outcomes for each in outcomes[name])
    )
    return "\n".join(
        [
            tabulate(rows, ["operator", *_COLUMNS], "plain"),
            f"Coverage of {target} in {scheme}: {ran} of {len(rows)} operators ran on it, and "
            f"cases broke {len(rules) - len(unbroken)} of {len(rules)} support rules.",
            *sorted(f"  Needs a test of your own: {rule.requirement}" for rule in unbroken),
        ]
    )
