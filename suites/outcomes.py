"""The possible outcomes of a case, and the tables that count them."""

import enum
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.suite import Table


class Outcome(enum.Enum):
    WHOLE = "Right, wholly on the target"
    FALLBACKS = "Right, with fallbacks"
    REFUSED = "Refused"
    WRONG = "Wrong"
    CRASHED = "Crashed"


FAULTS = (Outcome.WRONG, Outcome.CRASHED)


@dataclass(frozen=True)
class Result:
    case: str
    flow: str
    outcome: Outcome
    detail: str = ""
    """The operators that fell back, the reason for a refusal, the error, or the exception."""


def _by_flow(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.flow].append(result)
    return groups


def share(results: Sequence[Result], *outcomes: Outcome) -> float:
    """Return the fraction of the results that have one of these outcomes."""
    return sum(result.outcome in outcomes for result in results) / len(results)


def summary(title: str, results: Sequence[Result]) -> Table:
    rows = []
    for flow, own in _by_flow(results).items():
        counts = Counter(result.outcome for result in own)
        rows.append(
            {
                "Flow": flow,
                "Cases": str(len(own)),
                "Right": f"{share(own, Outcome.WHOLE, Outcome.FALLBACKS):.1%}",
                "Wholly on the target": f"{share(own, Outcome.WHOLE):.1%}",
                "With fallbacks": str(counts[Outcome.FALLBACKS]),
                **{each.value: str(counts[each]) for each in (Outcome.REFUSED, *FAULTS)},
            }
        )
    return Table(title, rows)


def refusals(results: Sequence[Result]) -> Table:
    """Count the refusals by flow and by reason, ignoring the particular value that was refused."""
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        if result.outcome is Outcome.REFUSED:
            kinds[result.flow, _reason(result.detail)].append(result.case.partition("[")[0])
    rows = [
        {
            "Flow": flow,
            "Reason": reason,
            "Cases": str(len(names)),
            "Operators or models": ", ".join(dict.fromkeys(names)),
        }
        for (flow, reason), names in sorted(kinds.items())
    ]
    return Table("Refusals", rows)


def _reason(message: str) -> str:
    """Return the reason given for the first refused operator, or else the first sentence."""
    found = re.search(r"^ {4}(\S.*)", message, re.MULTILINE)
    return re.split(r", but |\.(?:\s|$)", found[1] if found else message)[0]
