"""What can become of a case, and the tables that count it."""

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
    """The operators left off, the refusal, the error, or the exception."""


def by_flow(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.flow].append(result)
    return groups


def summary(title: str, results: Sequence[Result]) -> Table:
    rows = []
    for flow, own in by_flow(results).items():
        counts = Counter(result.outcome for result in own)
        right = counts[Outcome.WHOLE] + counts[Outcome.FALLBACKS]
        rows.append(
            {
                "Flow": flow,
                "Cases": str(len(own)),
                "Right": f"{right / len(own):.1%}",
                "Wholly on the target": f"{counts[Outcome.WHOLE] / len(own):.1%}",
                "With fallbacks": str(counts[Outcome.FALLBACKS]),
                **{each.value: str(counts[each]) for each in (Outcome.REFUSED, *FAULTS)},
            }
        )
    return Table(title, rows)


def refusals(results: Sequence[Result]) -> Table:
    """Refusals by their reason, less the offending value."""
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        if result.outcome is Outcome.REFUSED:
            kinds[result.flow, _reason(result.detail)].append(result.case.partition("[")[0])
    rows = [
        {
            "Flow": flow,
            "Reason": reason,
            "Cases": str(len(names)),
            "Of": ", ".join(dict.fromkeys(names)),
        }
        for (flow, reason), names in sorted(kinds.items())
    ]
    return Table("Refusals", rows)


def _reason(message: str) -> str:
    """The first reason under a list of offenders, or else the message's first sentence."""
    found = re.search(r"^ {4}(\S.*)", message, re.MULTILINE)
    return re.split(r", but |\.(?:\s|$)", found[1] if found else message)[0]
